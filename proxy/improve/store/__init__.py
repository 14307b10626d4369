"""Persistence of cycles, probes and experiences."""
