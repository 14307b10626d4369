"""Foregone's own JSON, where large integers and lone surrogates need not survive (see `exact_json`).

orjson has no build for Python 3.15 yet. There, msgspec stands in, so that installing needs no Rust compiler.
"""

import sys
from collections.abc import Callable
from typing import Any

if sys.version_info < (3, 15):
    from orjson import JSONDecodeError, dumps, loads
else:
    from msgspec import DecodeError as JSONDecodeError
    from msgspec.json import decode as loads
    from msgspec.json import encode

    def dumps(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
        return encode(value, enc_hook=default)


__all__ = ["JSONDecodeError", "dumps", "loads"]
