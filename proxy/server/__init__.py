"""`foregone serve`: workers, the scheduler, maintenance and MCP."""
