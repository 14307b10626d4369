"""Times `foregone estimate` against only parsing the same file: python -m bench.estimate"""

import inspect
import json
import random
import sys
import tempfile
from pathlib import Path

from bench.commands import FOREGONE, measure_milliseconds, run_to_completion

CONVERSATIONS_AND_TURNS = [(1, 10), (100, 50), (1, 200), (1, 2000)]
_PARSE = "import json, sys; list(map(json.loads, open(sys.argv[1])))"
_SOURCE = inspect.getsource(inspect)


def build_conversation(number, turns):
    rng = random.Random(number)
    messages = [{"role": "user", "content": f"Fix the failing test. Ticket {number}."}]
    for turn in range(turns):
        command = rng.choice(["pytest -q", "git diff", f"cat src/module_{turn}.py"])
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        call = {"id": f"call_{rng.randbytes(12).hex()}", "type": "function", "function": function}
        start = rng.randrange(len(_SOURCE) - 2000)
        output = json.dumps({"return_code": 0, "stdout": _SOURCE[start : start + 2000], "stderr": ""})
        messages.append({"role": "assistant", "content": "Next.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    return {"messages": messages}


def main():
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory) / "log.jsonl"
        for conversations, turns in CONVERSATIONS_AND_TURNS:
            log.write_text("\n".join(json.dumps(build_conversation(number, turns)) for number in range(conversations)))
            estimate_ms = measure_milliseconds(
                run_to_completion, [*FOREGONE, "estimate", log, "--harness", "json", "--state-dir", directory]
            )
            parse_ms = measure_milliseconds(run_to_completion, [sys.executable, "-c", _PARSE, log])
            size = log.stat().st_size / 1000**2
            label = f"{conversations} x {turns} turns, {size:.2f} MB"
            print(f"{label}: {estimate_ms / 1000:.2f} s, {estimate_ms / parse_ms:.0f} times a parse")


if __name__ == "__main__":
    main()
