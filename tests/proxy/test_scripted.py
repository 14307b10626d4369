"""The scripted model, as the official SDKs see it."""

import json

import anthropic
import openai
import pytest

from proxy.demo.scripted import ScriptedTurn, ToolCall
from tests.support.provider import StrictProvider

ARGUMENTS = {"command": "echo 'héllo wörld'"}
SCRIPT = [
    ScriptedTurn("Let me look at it.", [ToolCall("bash", ARGUMENTS)], thinking="A greeting is wanted."),
    ScriptedTurn("Done."),
]
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
TASK = {"role": "user", "content": "Greet."}


@pytest.fixture
async def model():
    async with StrictProvider(SCRIPT) as model:
        yield model


@pytest.fixture
async def openai_client(model):
    async with openai.AsyncOpenAI(base_url=model.url, api_key="dummy", _strict_response_validation=True) as client:
        yield client


def assert_full_history(request):
    assert (request.system, request.tools, request.results, request.turns) == ("Be brief.", {"bash": SCHEMA}, ["hi"], 1)


@pytest.mark.parametrize("streamed", [False, True])
async def test_chat(model, openai_client, streamed):
    async def send_request(messages):
        tools = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
        request = {"model": "m", "messages": messages, "tools": tools}
        if not streamed:
            return await openai_client.chat.completions.create(**request)
        async with openai_client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            return await stream.get_final_completion()

    history = [{"role": "system", "content": "Be brief."}, TASK]
    first = await send_request(history)
    turn = first.choices[0].message
    [call] = turn.tool_calls
    second = await send_request([*history, turn.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "hi"}])

    assert (turn.content, json.loads(call.function.arguments)) == ("Let me look at it.", ARGUMENTS)
    assert second.choices[0].message.content == "Done."
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens > 0
    assert_full_history(model.requests[1])


@pytest.mark.parametrize("streamed", [False, True])
async def test_responses(model, openai_client, streamed):
    async def send_request(items):
        tools = [{"type": "function", "name": "bash", "parameters": SCHEMA, "strict": False}]
        request = {"model": "m", "instructions": "Be brief.", "input": items, "tools": tools, "store": False}
        if not streamed:
            return await openai_client.responses.create(**request)
        async with openai_client.responses.stream(**request) as stream:
            return await stream.get_final_response()

    first = await send_request([TASK])
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "hi"}
    second = await send_request([TASK, *(item.to_dict() for item in first.output), result])

    assert (first.output_text, json.loads(call.arguments)) == ("Let me look at it.", ARGUMENTS)
    assert second.output_text == "Done."
    assert second.usage.input_tokens_details.cached_tokens == first.usage.input_tokens > 0
    assert_full_history(model.requests[1])


@pytest.mark.parametrize("streamed", [False, True])
async def test_messages(model, streamed):
    request = {"model": "m", "system": "Be brief.", "tools": [{"name": "bash", "input_schema": SCHEMA}]}

    async def send_request(messages):
        if not streamed:
            return await client.messages.create(**request, messages=messages, max_tokens=99)
        async with client.messages.stream(**request, messages=messages, max_tokens=99) as stream:
            return await stream.get_final_message()

    base_url = model.url.removesuffix("/v1")
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key="dummy", _strict_response_validation=True) as client:
        first = await send_request([TASK])
        thinking, text, call = first.content
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "hi"}]}
        second = await send_request([TASK, {"role": "assistant", "content": first.content}, result])
        counted = await client.messages.count_tokens(**request, messages=[TASK])

    assert (thinking.thinking, text.text, call.input) == ("A greeting is wanted.", "Let me look at it.", ARGUMENTS)
    assert second.content[0].text == "Done."
    assert second.usage.cache_read_input_tokens == first.usage.input_tokens == counted.input_tokens > 0
    assert_full_history(model.requests[1])
