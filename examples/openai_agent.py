"""A complete coding agent on the `openai` SDK. Foregone requires only the two marked lines.

OPENAI_BASE_URL=http://127.0.0.1:8787/v1 python openai_agent.py MODEL "TASK"
"""

import json
import subprocess
import sys

from openai import OpenAI

BASH = {
    "name": "bash",
    "description": "Run a shell command.",
    "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
}


def run_bash(command: str) -> str:
    process = subprocess.run(["bash", "-c", command], capture_output=True, text=True, errors="replace")
    # For Foregone: the exit code, in a field that the command's output cannot forge.
    return json.dumps({"return_code": process.returncode, "stdout": process.stdout, "stderr": process.stderr})


def run_task(model: str, task: str) -> str | None:
    # For Foregone: the name of that format.
    client = OpenAI(default_headers={"x-foregone-harness": "json"})
    tools = [{"type": "function", "function": BASH}]
    messages = [{"role": "system", "content": "You are a coding agent."}, {"role": "user", "content": task}]
    while True:
        turn = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        if not turn.tool_calls:
            return turn.content
        messages.append(turn)
        for call in turn.tool_calls:
            result = run_bash(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    print(run_task(*sys.argv[1:]))
