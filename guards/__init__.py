"""Foregone's rules. Everything here is a pure function of its arguments: no I/O and no clock."""
