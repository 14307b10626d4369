"""The bill in dollars, computed from records."""
