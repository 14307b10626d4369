"""Skipping the part of a history that an earlier request has already rewritten.

A history only grows, so most of a request is the same bytes as last time. Those bytes, from the provider's first turn
to its last but one, are replaced with a placeholder. The pipeline works on the remainder, and the placeholder goes
upstream as the bytes that the prefix produced before. The provider gets the same JSON as without the cache: if a check
fails, the full request is parsed instead.
"""

from proxy.pipeline.prefix_cache.cache import PrefixCache, PrefixMatch, encode_request

__all__ = ["PrefixCache", "PrefixMatch", "encode_request"]
