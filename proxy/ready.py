"""`python -m proxy.ready`, for health checks and exec probes: exits 0 if the proxy on FOREGONE_PORT is ready.

It runs every few seconds, so it imports only three standard modules.
"""

import os
import socket
import sys

_TIMEOUT_SECONDS = 3


def main() -> None:
    host, port = os.environ.get("FOREGONE_HOST") or "127.0.0.1", os.environ.get("FOREGONE_PORT") or "8787"
    try:
        with socket.create_connection((host, int(port)), _TIMEOUT_SECONDS) as proxy:
            proxy.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
            status = proxy.makefile("rb").readline().split()[1:2]
    except (OSError, ValueError) as error:
        sys.exit(f"foregone is not ready on port {port}: {error}")
    if status != [b"200"]:
        sys.exit(f"foregone is not ready on port {port}: /readyz did not return 200")


if __name__ == "__main__":
    main()
