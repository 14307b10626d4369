"""The admin API's routes for runs and triggers."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from guards import fast_json
from guards.exact_json import Json
from ledger.maintenance.triggers import Trigger, store_trigger
from proxy.admin.replies import ApiError, Backend, build_json_response, get_integer
from proxy.attempts.credentials import is_same_upstream
from proxy.relay.service import Service
from proxy.runs import store, views
from proxy.runs.control import STORE_TIMEOUT_SECONDS, RunController, generate_run_id
from proxy.runs.rules.commands import RunCommand
from proxy.runs.rules.run import CommandRejectedError, get_root_id
from proxy.runs.rules.spec import RunSpec
from proxy.state.settings import format_validation_error
from proxy.system.errors import CommandError, UsageError

_STATUS_BY_ERROR: dict[type, int] = {store.NotFoundError: 404, UsageError: 400}


class _RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _CreateRunBody(_RequestBody):
    id: str = Field(default_factory=secrets.token_hex, min_length=1, max_length=200)
    spec: Json


class _CreateTriggerBody(_RequestBody):
    key: str = Field(min_length=1, max_length=500)
    kind: str = Field(default="manual", pattern=r"^[a-z][a-z0-9-]{0,39}$")
    detail: Json = {}


def build_routes(service: Backend) -> list[web.RouteDef]:
    api = _RunsApi(RunController(service.settings, service.ledger), can_write=isinstance(service, Service))
    return [
        web.get("/api/runs", _wrap_endpoint(api.list_runs)),
        web.get("/api/runs/{run}", _wrap_endpoint(api.get_run_details)),
        web.get("/api/runs/{run}/{view:changes|preview}", _wrap_endpoint(api.get_changes)),
        web.get("/api/runs/{run}/artifact", _wrap_endpoint(api.get_artifact)),
        web.post("/api/runs", _wrap_endpoint(api.create_run)),
        web.post("/api/runs/{run}/commands", _wrap_endpoint(api.execute_command)),
        web.post("/api/triggers", _wrap_endpoint(api.create_trigger)),
    ]


def _wrap_endpoint(endpoint: Callable[[web.Request], Awaitable[Json]]) -> Handler:
    """Serialize the endpoint's result, and map its errors to HTTP statuses."""

    async def handle_request(request: web.Request) -> web.Response:
        try:
            return build_json_response(await endpoint(request))
        except (CommandError, CommandRejectedError) as error:
            raise ApiError(_STATUS_BY_ERROR.get(type(error), 409), str(error)) from None

    return handle_request


class _RunsApi:
    def __init__(self, controller: RunController, can_write: bool) -> None:
        self._can_write = can_write
        self._controller = controller
        self._keys = controller.ledger.keys

    async def list_runs(self, request: web.Request) -> Json:
        before, limit = get_integer(request, "before", None), get_integer(request, "limit", 50, 1, 500)
        return await self._controller.read_store(lambda session: views.list_runs(session, self._keys, before, limit))

    async def get_run_details(self, request: web.Request) -> Json:
        run_id = request.match_info["run"]
        return await self._controller.read_store(
            lambda session: views.get_run_details(session, *store.load_run(session, self._keys, run_id))
        )

    async def get_changes(self, request: web.Request) -> Json:
        _, run = await self._controller.load_run(request.match_info["run"])
        offset, limit = (
            get_integer(request, "offset", 0),
            get_integer(request, "limit", views.CHANGES_PER_PAGE, 1, 5000),
        )
        attempt_id, preview = request.query.get("attempt"), request.match_info["view"] == "preview"
        directory = self._controller.directory
        return await asyncio.to_thread(views.get_changes_page, directory, run, attempt_id, offset, limit, preview)

    async def get_artifact(self, request: web.Request) -> Json:
        _, run = await self._controller.load_run(request.match_info["run"])
        offset, limit = (
            get_integer(request, "offset", 0),
            get_integer(request, "limit", views.BYTES_PER_PAGE, 1, 1 << 20),
        )
        name = request.query.get("name", "")
        return await asyncio.to_thread(views.get_artifact_page, self._controller.directory, run, name, offset, limit)

    async def create_run(self, request: web.Request) -> Json:
        body = _validate_body(_CreateRunBody, await self._read_body(request))
        return await self._controller.create_run(generate_run_id(), await self._validate_spec(body.spec), True, body.id)

    async def execute_command(self, request: web.Request) -> Json:
        from proxy.runs.executor import recover_if_unlocked

        controller, run_id = self._controller, request.match_info["run"]
        body: Json = {"id": secrets.token_hex()} | await self._read_body(request)
        _, run = await controller.load_run(run_id)
        if body.get("action") == "revise" and isinstance(body.get("spec"), dict):
            body["spec"] = await self._validate_spec({"project": run.spec.project} | body["spec"])
        command = _validate_body(RunCommand, body)
        if needs_executor := command.action in ("resume", "integrate"):
            self._require_executor(run.spec.upstream)
        await recover_if_unlocked(controller, get_root_id(run_id))
        summary = await controller.execute_command(run_id, command, detached=True if needs_executor else None)
        if not needs_executor:
            await recover_if_unlocked(controller, get_root_id(run_id))
        return summary

    async def create_trigger(self, request: web.Request) -> Json:
        body = _validate_body(_CreateTriggerBody, await self._read_body(request))
        trigger = Trigger(body.key, "api", body.kind, body.detail)
        is_stored = await self._controller.ledger.transact(
            lambda transaction: store_trigger(transaction, self._keys, trigger), STORE_TIMEOUT_SECONDS
        )
        return {"stored": is_stored}

    async def _validate_spec(self, values: Json) -> RunSpec:
        from proxy.runs.specs import validate_spec

        self._require_executor(str(values.get("upstream") or self._controller.settings.upstream))
        return await asyncio.to_thread(validate_spec, values, None, self._controller.settings)

    def _require_executor(self, upstream: str | None) -> None:
        settings = self._controller.settings
        if not settings.enable_runs:
            raise ApiError(403, "enable_runs is false; start `foregone serve` with --enable-runs")
        if not is_same_upstream(upstream, settings.upstream):
            raise ApiError(403, "the run's upstream differs from this server's; use a server with the same upstream")

    async def _read_body(self, request: web.Request) -> Json:
        if not self._can_write:
            raise ApiError(403, "this panel is read-only; use `foregone runs`, or the admin port of `foregone serve`")
        try:
            body = fast_json.loads(await request.read())
        except fast_json.JSONDecodeError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise ApiError(400, "the body must be a JSON object")
        return body


def _validate_body[M: BaseModel](model: type[M], body: Json) -> M:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise ApiError(400, format_validation_error(error)) from None
