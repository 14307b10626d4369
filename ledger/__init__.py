"""Signed, chained records and the encrypted content that they reference."""
