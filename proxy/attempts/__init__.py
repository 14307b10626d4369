"""Agent processes: the gateway, the signing shell wrapper and `foregone exec`."""
