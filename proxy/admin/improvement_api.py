"""Read-only admin API routes for cycles, revisions and experiences."""

from aiohttp import web

from proxy.admin.replies import Backend, build_json_response, get_integer, query_store, require_found
from proxy.improve.report import explain_cycle
from proxy.improve.store import experience, queries


def build_routes(service: Backend) -> list[web.RouteDef]:
    keys = service.ledger.keys

    async def handle_overview(request: web.Request) -> web.Response:
        limit = get_integer(request, "limit", 50, 1, 1000)
        result = await query_store(service, lambda session: queries.get_overview(session, limit))
        return build_json_response(result | {"cycles": list(map(explain_cycle, result["cycles"]))})

    async def handle_cycle(request: web.Request) -> web.Response:
        result = await query_store(
            service, lambda session: queries.get_cycle_details(session, keys, request.match_info["id"])
        )
        return build_json_response(explain_cycle(require_found(result, "cycle")))

    async def handle_revision(request: web.Request) -> web.Response:
        revision_ids = request.match_info["id"], request.query.get("against")
        return build_json_response(
            require_found(
                await query_store(service, lambda session: queries.get_revision_details(session, keys, *revision_ids)),
                "revision",
            )
        )

    async def handle_experiences(request: web.Request) -> web.Response:
        return build_json_response(
            {"experiences": await query_store(service, lambda session: experience.load_library(session, keys))}
        )

    return [
        web.get("/api/improvement", handle_overview),
        web.get("/api/cycles/{id}", handle_cycle),
        web.get("/api/revisions/{id}", handle_revision),
        web.get("/api/experiences", handle_experiences),
    ]
