"""Offline verification of a store, an export or a log."""
