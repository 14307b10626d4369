"""Which headers cross the proxy, and which callers may use it."""

import ipaddress

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy, istr

MAX_HEADER_BYTES = 64 * 1024

_HOP_BY_HOP_HEADERS = tuple(
    map(
        istr,
        (
            "Connection",
            "Content-Length",
            "Expect",
            "Host",
            "Keep-Alive",
            "Proxy-Authenticate",
            "Proxy-Authorization",
            "Proxy-Connection",
            "TE",
            "Trailer",
            "Transfer-Encoding",
            "Upgrade",
            "X-Foregone-Harness",
            "X-Foregone-Project",
            "X-Foregone-User",
        ),
    )
)


def copy_end_to_end_headers(headers: CIMultiDict[str] | CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in headers.get("Connection", "").split(","):
        kept.popall(name.strip(), None)
    for name in _HOP_BY_HOP_HEADERS:
        kept.popall(name, None)
    return kept


def is_browser_request(request: web.BaseRequest) -> bool:
    """Desktop agents have origins of their own, such as vscode-file://, which a page cannot claim.

    After DNS rebinding, a page sends no Origin with a GET, but its Host header is a domain name.
    """
    headers = request.headers
    if origin := headers.get("Origin"):
        return origin == "null" or origin.startswith(("http:", "https:"))
    if "Sec-Fetch-Site" in headers:
        return headers["Sec-Fetch-Site"] != "none"
    return headers.get("User-Agent", "").startswith("Mozilla/") and not is_ip_or_localhost(request.host)


def is_ip_or_localhost(host_header: str) -> bool:
    host = host_header.partition("]")[0][1:] if host_header.startswith("[") else host_header.partition(":")[0]
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True


def copy_decoded_headers(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    """Return the headers of a response whose body has been decompressed."""
    copied = copy_end_to_end_headers(headers)
    copied.popall("Content-Encoding", None)
    return copied
