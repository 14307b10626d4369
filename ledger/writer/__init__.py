"""The write queue and the writer thread."""
