"""Outbound HTTP to the provider."""
