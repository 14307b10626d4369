"""A coding agent on the OpenAI Agents SDK, behind Foregone.

OPENAI_BASE_URL=http://127.0.0.1:8787/v1 python agents_sdk_agent.py MODEL "TASK"
"""

import json
import subprocess
import sys

from agents import Agent, ModelSettings, RunConfig, Runner, function_tool


# A strict tool cannot accept the `then` argument, so plans would have to use the text channel.
@function_tool(strict_mode=False)
def bash(command: str) -> str:
    """Run a shell command."""
    process = subprocess.run(["bash", "-c", command], capture_output=True, text=True, errors="replace")
    return json.dumps({"return_code": process.returncode, "stdout": process.stdout, "stderr": process.stderr})


def run_task(model: str, task: str) -> str:
    settings = ModelSettings(
        extra_headers={"x-foregone-harness": "json"},
        # Foregone can substitute a step only if the agent, not the provider, stores the history.
        store=False,
        response_include=["reasoning.encrypted_content"],
    )
    agent = Agent("coder", instructions="You are a coding agent.", model=model, model_settings=settings, tools=[bash])
    # Traces would send the conversation to OpenAI, bypassing the proxy and its configured upstream.
    config = RunConfig(tracing_disabled=True)
    # The SDK counts each step as a turn, although it needs no model call.
    return Runner.run_sync(agent, task, max_turns=100, run_config=config).final_output


if __name__ == "__main__":
    print(run_task(*sys.argv[1:]))
