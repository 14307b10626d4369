"""Authentication for the admin port.

No cookie is used, because a browser sends a host's cookies to all of its ports, and the agent may listen on one.
"""

import hmac
import time

from aiohttp import web

_TICKET_SECONDS = 120


def derive_token(token: str, purpose: str) -> str:
    return hmac.digest(_encode(token), _encode(purpose), "sha256").hex()[:32]


def is_same_token(candidate: str, expected: str) -> bool:
    return hmac.compare_digest(_encode(candidate), _encode(expected))


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def get_bearer_token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def create_ticket(token: str, expiry: str | None = None) -> str:
    """Return a single-use, short-lived substitute for `token`. Other users can read a browser's command line."""
    expiry = expiry or f"{time.time() + _TICKET_SECONDS:.6f}"
    return f"{expiry}-{derive_token(token, f'ticket/{expiry}')}"


class TicketValidator:
    def __init__(self, token: str) -> None:
        self._token = token
        self._redeemed: set[str] = set()

    def redeem(self, candidate: str) -> bool:
        expiry = candidate.partition("-")[0]
        if (
            not is_same_token(candidate, create_ticket(self._token, expiry))
            or candidate in self._redeemed
            or float(expiry) < time.time()
        ):
            return False
        self._redeemed.add(candidate)
        return True


def is_from_another_origin(request: web.Request) -> bool:
    """Top-level navigation to the panel is exempt, because the linking page cannot read the response."""
    headers = request.headers
    if site := headers.get("Sec-Fetch-Site"):
        is_panel_navigation = request.path == "/" and headers.get("Sec-Fetch-Dest") == "document"
        return site not in ("same-origin", "none") and not is_panel_navigation
    return "Origin" in headers and headers["Origin"].partition("://")[2] != request.host
