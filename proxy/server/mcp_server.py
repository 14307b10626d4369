"""`foregone mcp`: the status report as an MCP tool. It includes counts and names, and no content."""

from importlib.metadata import version
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from ledger.queries.status import get_policy
from proxy.reports.status import get_status
from proxy.state.settings import Settings
from proxy.state.stores import has_state, read_store
from proxy.system.errors import CommandError

# The result goes into a model's context, so its size is limited.
_REPORT_FIELDS = ("store", "policy", "counters", "routes", "awaiting")
_MAX_ROUTES = 10


def create_status_server(settings: Settings) -> MCPServer:
    server = MCPServer("foregone", version=version("foregone"), log_level="WARNING")

    @server.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
    def foregone_status() -> dict[str, Any]:
        """The state of Foregone, the proxy between you and your model: its policy, its counters, why calls on the
        busiest routes (harness and model) went to the provider, and the served steps that await a result."""
        return _build_report(settings)

    return server


def _build_report(settings: Settings) -> dict[str, Any]:
    if not has_state(settings):
        raise ToolError(f"no proxy has used {settings.state_dir}; pass the proxy's --state-dir to `foregone mcp`")
    try:
        report = get_status(settings)
        if "counters" in report:
            with read_store(settings) as (session, _):
                report["policy"] = get_policy(session)
    except CommandError as error:
        raise ToolError(str(error)) from None
    del report.get("routes", [])[_MAX_ROUTES:]
    return {name: report[name] for name in _REPORT_FIELDS if name in report}
