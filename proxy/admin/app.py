"""Builds the admin application, with authentication on every route."""

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.admin import api, cost_api, improvement_api, runs_api
from proxy.admin.auth import TicketValidator, derive_token, get_bearer_token, is_from_another_origin, is_same_token
from proxy.admin.events import EventStreams
from proxy.admin.metrics import Metrics, build_metrics_routes
from proxy.admin.replies import Backend, build_error_response, build_json_response, handle_errors
from proxy.admin.static_files import StaticFiles
from proxy.state.stores import get_admin_token

_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def create_admin_app(service: Backend, metrics: Metrics) -> web.Application:
    app = create_panel_app(service, get_admin_token(service.settings))
    app.add_routes(build_metrics_routes(service, metrics))
    return app


def create_panel_app(service: Backend, token: str) -> web.Application:
    """Create an application with the routes that need no running proxy."""
    auth, streams = AuthMiddleware(token), EventStreams(service)
    app = web.Application(middlewares=[auth.authenticate, handle_errors])
    app.add_routes([*auth.build_routes(), web.get("/api/events", streams.serve, allow_head=False)])
    for module in (api, cost_api, runs_api, improvement_api):
        app.add_routes(module.build_routes(service))
    app.on_response_prepare.append(auth.add_headers)
    app.on_shutdown.append(streams.close_all)
    return app


class AuthMiddleware:
    def __init__(self, token: str) -> None:
        self._token = token
        # A browser stores only this token, because the admin token can also start runs.
        self._read_only_token = derive_token(token, "reading")
        self._tickets = TicketValidator(token)
        self._files = StaticFiles(token)

    def build_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._serve_index),
            web.get("/entry", self._serve_entry),
            web.get("/static/{key}/{name}", self._files.serve_file),
        ]

    async def _serve_index(self, request: web.Request) -> web.Response:
        return self._files.build_index_response(200)

    async def _serve_entry(self, request: web.Request) -> web.Response:
        return build_json_response(
            {"token": self._read_only_token, "files": f"./static/{self._files.key}/", "names": self._files.names}
        )

    @web.middleware
    async def authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if is_from_another_origin(request):
            return build_error_response(403, "a web page of another origin cannot use this port")
        if self._is_authorized(request):
            return await handler(request)
        # The index page contains no data. It retries with the browser's stored token, or shows the login form.
        response = (
            self._files.build_index_response(401)
            if request.path == "/"
            else build_error_response(
                401, "send the admin token as `Authorization: Bearer TOKEN`; see `foregone panel --token`"
            )
        )
        response.headers["WWW-Authenticate"] = 'Bearer realm="foregone"'
        return response

    def _is_authorized(self, request: web.Request) -> bool:
        if is_same_token(get_bearer_token(request), self._token):
            return True
        if request.method == "GET" and is_same_token(get_bearer_token(request), self._read_only_token):
            return True
        match request.path.split("/")[1:]:
            case [""]:
                return is_same_token(request.query.get("token", ""), self._token)
            case ["entry"]:
                return self._tickets.redeem(get_bearer_token(request))
            case ["static", key, _]:
                return is_same_token(key, self._files.key)
        return False

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        for name, value in (_HEADERS | {"Content-Security-Policy": self._files.policy}).items():
            response.headers.setdefault(name, value)
