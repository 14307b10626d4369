"""Listening sockets."""

import os
import socket
import sys

from proxy.system.errors import UsageError

_BACKLOG = 2048


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, reuse_port=shared)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host name cannot be resolved"
        raise UsageError(f"cannot listen on {host}:{port}: {cause}") from None


def bind_worker_sockets(host: str, port: int, count: int) -> list[socket.socket]:
    """Return `count` listening sockets on one port, one for each worker process."""
    first = bind(host, port)
    if count == 1 or sys.platform != "linux":
        return [first, *(first.dup() for _ in range(count - 1))]
    # Linux balances connections among SO_REUSEPORT sockets. The first bind is exclusive, so that it fails if another
    # proxy already listens on the port.
    with first:
        port = first.getsockname()[1]
    return [bind(host, port, shared=True) for _ in range(count)]


def get_socket_url(listener: socket.socket) -> str:
    """Return the URL by which a local client reaches `listener`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
