"""Runs: one task executed under a budget, verified and written back. The request path never imports this."""
