"""The SQLite and PostgreSQL backends, and their tables."""
