"""Savings reports for recorded conversations (`estimate`) and live ones (`holdout`, `backoff`)."""
