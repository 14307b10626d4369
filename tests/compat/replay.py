"""Replays the recorded conversations through a real `serve` that has the released version's state directory."""

import gzip
import json
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2

from tests.support.serve import Serve

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
MANIFEST = json.loads((FIXTURE_DIRECTORY / "manifest.json").read_text())


def read_compressed(name):
    return gzip.decompress((FIXTURE_DIRECTORY / name).read_bytes()).decode()


def extract_state(directory):
    with tarfile.open(FIXTURE_DIRECTORY / "state.tar.gz") as archive:
        archive.extractall(directory)
    return directory / "state"


class ReplayHandler(BaseHTTPRequestHandler):
    """Stores each request in `server.requests`, and sends the next of `server.responses`."""

    def do_POST(self):
        self.server.requests.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
        unexpected = {"status": 500, "content_type": "text/plain", "body": "unexpected provider call"}
        response = next(self.server.responses, unexpected)
        body = response["body"].encode()
        self.send_response(response["status"])
        self.send_header("content-type", response["content_type"])
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def start_serve(directory, env=None):
    """Yields `serve` and its provider. `retention_days` is large so that the old conversations are not pruned.

    The price ratios are those of the recordings, so that trimming makes its next batch at the same request.
    """
    settings = {"retention_days": 36500, "price_cached": 0.1, "price_cache_write": 1}
    with ThreadingHTTPServer(("127.0.0.1", 0), ReplayHandler) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        upstream = f"http://127.0.0.1:{provider.server_port}/v1"
        try:
            with Serve(upstream, extract_state(directory), env=env, **settings) as serve:
                yield serve, provider
        finally:
            provider.shutdown()


def replay_conversation(serve, provider, recording):
    """Asserts that each request causes the recorded provider calls, or is answered with the recorded step."""
    step_ids = {}
    with httpx2.Client(base_url=serve.url, verify=False, trust_env=False, timeout=60) as client:
        for exchange in recording:
            request, expected_calls = exchange["request"], exchange["provider_calls"]
            provider.requests, provider.responses = [], (call["response"] for call in expected_calls)
            body = request["body"]
            for recorded_id, served_id in step_ids.items():
                body = body.replace(recorded_id, served_id)

            response = client.post(request["path"], headers=request["headers"], content=body)

            assert response.status_code == 200, response.text
            assert [path for path, _ in provider.requests] == [call["path"] for call in expected_calls]
            for (_, actual_body), call in zip(provider.requests, expected_calls, strict=True):
                assert_same_body(json.loads(actual_body), json.loads(call["body"]))
            assert ("x-foregone-step" in response.headers) == bool(exchange["step_id"])
            if exchange["step_id"]:
                step_ids[exchange["step_id"]] = response.headers["x-foregone-step"]
                assert [read_step_arguments(response.text)] == exchange["call_arguments"]


def read_step_arguments(text):
    """The arguments of the only call in a response of any dialect, streamed or not."""
    lines = [line.removeprefix("data: ") for line in text.splitlines()]
    events = [json.loads(line) for line in lines if line.startswith("{")]
    response = events[-1].get("response", events[-1])
    if "output" in response:
        [call] = response["output"]
        return call["input"] if "input" in call else json.loads(call["arguments"])
    if "content" in response:
        return response["content"][0]["input"]
    messages = [choice.get("delta", choice.get("message")) for event in events for choice in event.get("choices", [])]
    fragments = [call["function"].get("arguments", "") for each in messages for call in each.get("tool_calls", [])]
    fragments += [event.get("delta", {}).get("partial_json", "") for event in events]
    return json.loads("".join(fragments))


def assert_same_body(actual, expected):
    """Compares values and key order. A cache marker may be added, but not removed or changed."""
    actual_lines = json.dumps(remove_added_markers(actual, expected), indent=1).splitlines()
    assert actual_lines == json.dumps(expected, indent=1).splitlines()


def remove_added_markers(actual, expected):
    match actual, expected:
        case dict(), dict():
            keys = [key for key in actual if key != "cache_control" or key in expected]
            return {key: remove_added_markers(actual[key], expected.get(key)) for key in keys}
        case list(), list() if len(actual) == len(expected):
            return list(map(remove_added_markers, actual, expected, strict=True))
        # A string must become a text block to carry a marker.
        case [{"type": "text", "text": text, "cache_control": _}], str():
            return text
    return actual
