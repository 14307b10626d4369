"""Helpers for the API's routes: store queries, query parameters and JSON responses."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from guards import exact_json
from ledger.queries.records import AmbiguousId
from ledger.storage.store import Session, StoreUnavailable
from ledger.writer.ledger import Ledger
from proxy.state.settings import Settings

_MAX_INTEGER = 2**63 - 1
_MIN_STORE_TIMEOUT_SECONDS = 5
"""API queries can be slower than those on the request path, which `store_timeout` is tuned for."""


class Backend(Protocol):
    """The part of the service that routes use. `foregone panel` has no relay, and a read-only ledger."""

    @property
    def settings(self) -> Settings: ...

    @property
    def ledger(self) -> Ledger: ...


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def query_store[T](service: Backend, query: Callable[[Session], T]) -> T:
    return await service.ledger.read(query, max(service.settings.store_timeout, _MIN_STORE_TIMEOUT_SECONDS))


def build_json_response(value: Any, status: int = 200) -> web.Response:
    # Tool arguments and results can contain lone surrogates and integers over 64 bits, which orjson rejects.
    return web.Response(body=exact_json.dumps(value), status=status, content_type="application/json")


def build_error_response(status: int, message: str) -> web.Response:
    return build_json_response({"error": message}, status)


def require_found[T](value: T | None, description: str) -> T:
    if value is None:
        raise ApiError(404, f"there is no such {description}")
    return value


def parse_integer(name: str, text: str, minimum: int = 0, maximum: int = _MAX_INTEGER) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and minimum <= int(text) <= maximum):
        raise ApiError(400, f"{name} must be a whole number from {minimum} to {maximum}")
    return int(text)


def get_integer[T](
    request: web.Request, name: str, default: T, minimum: int = 0, maximum: int = _MAX_INTEGER
) -> int | T:
    return parse_integer(name, request.query[name], minimum, maximum) if name in request.query else default


def get_choice[T](request: web.Request, name: str, allowed: Collection[str], default: T) -> str | T:
    if name in request.query and request.query[name] not in allowed:
        raise ApiError(400, f"{name} must be one of {', '.join(allowed)}")
    return request.query.get(name, default)


@web.middleware
async def handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return build_error_response(error.status, str(error))
    except AmbiguousId as error:
        return build_error_response(400, str(error))
    except StoreUnavailable as error:
        return build_error_response(503, f"the store is unavailable: {error}")
    except web.HTTPNotFound:
        return build_error_response(404, "there is no such route")
    except web.HTTPMethodNotAllowed as error:
        response = build_error_response(405, f"this route does not accept {request.method}")
        response.headers["Allow"] = error.headers["Allow"]
        return response
