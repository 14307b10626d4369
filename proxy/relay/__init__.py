"""The proxy port: HTTP on both sides of the pipeline."""

from proxy.relay.handler import Relay, open_relay
from proxy.relay.listener import serve_socket

__all__ = ["Relay", "open_relay", "serve_socket"]
