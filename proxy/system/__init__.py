"""Operating system interfaces: errors, logging, sockets, tasks and the terminal."""
