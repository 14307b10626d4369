from guards.cost.context import measure_new_results, measure_schemas
from guards.history.entries import Call, Result, Turn
from guards.history.exchanges import group_exchanges
from guards.history.tools import Tool


def make_tool(name, namespace=None, **wire):
    return Tool(name, {}, namespace=namespace, wire=wire)


def test_schemas_are_grouped_by_mcp_server_and_deferred_tools_are_omitted():
    tools = [
        make_tool("mcp__docs__search"),
        make_tool("fetch", "mcp__docs__"),
        make_tool("exec", "functions"),
        make_tool("rare", defer_loading=True),
    ]
    assert measure_schemas(tools) == {"mcp__docs": 4, "exec": 2}


def test_many_long_names_give_a_small_result_with_the_same_sum():
    sizes = measure_schemas(make_tool(f"{index}{'x' * 1000}") for index in range(500))
    assert (len(sizes), max(map(len, sizes)), sum(sizes.values())) == (25, 64, 1000)


def test_only_the_newest_results_are_measured_under_offered_names():
    image = {"type": "image", "source": {"data": "A" * 1_000_000}}
    history = group_exchanges(
        [
            Turn("", [Call("a", "read", {})]),
            Result("a", ["old"]),
            Turn("", [Call("b", "read", {}), Call("c", "text that the model wrote", {})]),
            Result("b", ["é\ud83d", image]),
            Result("c", ["no such tool"]),
        ]
    )
    assert measure_new_results(history, {"read": make_tool("read")}) == {"read": 6003, "(unknown)": 12}
