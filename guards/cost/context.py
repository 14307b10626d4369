"""What fills a context: the sizes of tool schemas and results, by tool or MCP server."""

from collections import Counter
from collections.abc import Iterable, Mapping

from guards import exact_json
from guards.cost.prices import BYTES_PER_TOKEN
from guards.history.entries import Part
from guards.history.exchanges import History
from guards.history.tools import Tool

OTHER_TOOLS = "(other)"
UNKNOWN_TOOL = "(unknown)"

_MAX_NAME_COUNT = 24
_MAX_NAME_LENGTH = 64
_MCP_PREFIX = "mcp__"
# Providers bill an image by its pixels, which its encoded size says little about.
_IMAGE_BYTES = 1500 * BYTES_PER_TOKEN
_IMAGE_TYPES = ("image", "image_url", "input_image")


def get_group_name(tool: Tool) -> str:
    """Return `mcp__SERVER` for a tool of an MCP server, and the tool's own name for any other."""
    name = tool.namespace if tool.namespace and tool.namespace.startswith(_MCP_PREFIX) else tool.name
    if name.startswith(_MCP_PREFIX):
        name = _MCP_PREFIX + name.removeprefix(_MCP_PREFIX).partition("__")[0]
    return name[:_MAX_NAME_LENGTH]


def measure_schemas(tools: Iterable[Tool]) -> dict[str, int]:
    """Return the bytes of the definitions. A deferred tool is not in the context until the model loads it."""
    sizes: Counter[str] = Counter()
    for tool in tools:
        if not tool.wire.get("defer_loading"):
            sizes[get_group_name(tool)] += len(exact_json.dumps(tool.wire))
    return limit_sizes(sizes, _MAX_NAME_COUNT)


def measure_new_results(history: History, tools: Mapping[str, Tool]) -> dict[str, int]:
    """Return the bytes of the results since the provider's last turn. Only the names in `tools` are used."""
    exchange = history[-1]
    names = {call.id: get_group_name(tools[call.tool]) for call in exchange.calls if call.tool in tools}
    sizes: Counter[str] = Counter()
    for call_id, result in exchange.results.items():
        sizes[names.get(call_id, UNKNOWN_TOOL)] += sum(map(_measure_part, result.parts))
    return limit_sizes(sizes, _MAX_NAME_COUNT)


def limit_sizes(sizes: Counter[str], name_count: int) -> dict[str, int]:
    """Return the `name_count` largest sizes in descending order, and the sum of the others as `OTHER_TOOLS`."""
    largest = dict(sizes.most_common(name_count))
    if remainder := sizes.total() - sum(largest.values()):
        largest[OTHER_TOOLS] = largest.get(OTHER_TOOLS, 0) + remainder
    return largest


def _measure_part(part: Part) -> int:
    if isinstance(part, str):
        return len(part) if part.isascii() else len(part.encode(errors="replace"))
    return _IMAGE_BYTES if part.get("type") in _IMAGE_TYPES else len(exact_json.dumps(part))
