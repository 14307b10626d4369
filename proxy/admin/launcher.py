"""`foregone panel`: opens the running proxy's panel, or serves one from the store."""

import secrets
import sys
import webbrowser
from dataclasses import dataclass
from threading import Thread
from urllib.parse import urlencode

import aiohttp

from ledger.writer.ledger import Ledger
from proxy.admin.address import read_published_url
from proxy.admin.app import create_panel_app
from proxy.admin.auth import create_ticket
from proxy.admin.listener import serve_app
from proxy.state.settings import Settings
from proxy.state.stores import get_admin_token, open_store, read_store
from proxy.system.logs import configure_logging
from proxy.system.process import create_stop_event
from proxy.system.sockets import bind, get_socket_url

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=3)


@dataclass(frozen=True)
class _ReadOnlyBackend:
    settings: Settings
    ledger: Ledger


async def launch_panel(settings: Settings, port: int, in_browser: bool) -> None:
    url, token = read_published_url(settings.state_dir), get_admin_token(settings)
    if url and await _accepts_token(url, token):
        _print_login_url(url, token)
        if in_browser:
            _start_browser(url, token)
    else:
        await _serve_from_store(settings, port, in_browser)


async def _accepts_token(url: str, token: str) -> bool:
    """The proxy may use a different `admin_token` than this command."""
    try:
        async with aiohttp.ClientSession(
            timeout=_PROBE_TIMEOUT, headers={"Authorization": f"Bearer {token}"}
        ) as client:
            return (await client.head(url, allow_redirects=False)).status == 200
    except aiohttp.ClientError, TimeoutError:
        return False


async def _serve_from_store(settings: Settings, port: int, in_browser: bool) -> None:
    configure_logging("error")
    stop = create_stop_event()
    # An open tab keeps sending its token to this port, which any program can bind next, so use a temporary token.
    token = secrets.token_hex(16)
    app = create_panel_app(_ReadOnlyBackend(settings, _create_read_only_ledger(settings)), token)
    with bind("127.0.0.1", port) as listener:
        async with serve_app(app, listener):
            _print_login_url(get_socket_url(listener), token)
            print("Serving the panel from the store. Press Ctrl+C to stop.", file=sys.stderr)
            if in_browser:
                Thread(target=_start_browser, args=(get_socket_url(listener), token), daemon=True).start()
            await stop.wait()


def _create_read_only_ledger(settings: Settings) -> Ledger:
    """The ledger is never started, so it signs and writes nothing. An unreadable store raises here."""
    with read_store(settings) as (_, keys):
        return Ledger(open_store(settings, keys), keys, 0, settings.store_timeout, lambda records: None)


def _build_login_url(url: str, token: str) -> str:
    return f"{url}/?{urlencode({'token': token})}"


def _print_login_url(url: str, token: str) -> None:
    print(_build_login_url(url, token), flush=True)


def _start_browser(url: str, token: str) -> None:
    webbrowser.open(_build_login_url(url, create_ticket(token)))
