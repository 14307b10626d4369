"""Parsing tool results into receipts: harness profiles and exit status rules."""
