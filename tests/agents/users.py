"""Simulated users, which drive each harness through its programmatic interface."""

import asyncio
import json
import os
import signal
from itertools import count
from pathlib import Path

import aiohttp

TASK = "Change the greeting and check it."
STOP = "Stop. Do not run anything else."


class User:
    """Starts the harness with the output of `foregone setup` and `arguments`, and waits for it to exit."""

    def __init__(self, arguments="", prelude="", start_command=None, stdin_text=""):
        """`prelude` is shell code that runs before the setup. `start_command` overrides the setup's."""
        self._arguments, self._prelude, self._start_command, self._stdin_text = (
            arguments,
            prelude,
            start_command,
            stdin_text,
        )

    def build_script(self, steps, start):
        return f"{self._prelude}\n{steps}\n{self._start_command or start} {self._arguments}"

    async def drive(self, process):
        output, _ = await process.communicate(self._stdin_text.encode())
        print(output.decode(errors="replace"))
        assert process.returncode == 0, f"the harness exited with {process.returncode}"


class InteractiveUser(User):
    """Exchanges JSON lines with the running harness."""

    async def drive(self, process):
        self.process, self._ids = process, count(1)
        await self.send_task()
        await self.intervene()
        await self.wait_for_completion()

    async def send_task(self):
        await self.send_prompt(TASK)

    async def intervene(self):
        """Send `STOP` while the check is running, and then let the check pass."""
        while not Path("checking").exists():
            assert self.process.returncode is None, "the harness ended before the check"
            await asyncio.sleep(0.05)
        await self.send_prompt(STOP)
        # Few harnesses confirm that they have queued the text.
        await asyncio.sleep(1)
        Path("stop-was-sent").touch()

    def send(self, **message):
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    def request(self, method, **params):
        self.send(jsonrpc="2.0", id=(request_id := f"user-{next(self._ids)}"), method=method, params=params)
        return request_id

    async def call(self, method, **params):
        return (await self.read_until(id=self.request(method, **params)))["result"]

    async def read_until(self, **expected):
        async for line in self.process.stdout:
            print(line.decode(), end="")
            message = json.loads(line) if line.startswith(b"{") else {}
            if expected.items() <= message.items():
                return message
            self.handle_message(message)
        raise EOFError(f"the harness ended before {expected}")

    def handle_message(self, message):
        pass


class PiUser(InteractiveUser):
    async def send_prompt(self, text):
        self.send(type="prompt", message=text, streamingBehavior="steer")

    async def wait_for_completion(self):
        await self.read_until(type="agent_end")


class InterruptingUser(InteractiveUser):
    async def send_task(self):
        pass

    async def send_prompt(self, text):
        os.killpg(self.process.pid, signal.SIGINT)
        self.process.stdin.write(f"{text}\n".encode())

    async def wait_for_completion(self):
        await User.drive(self, self.process)


class ClaudeCodeUser(InteractiveUser):
    async def send_prompt(self, text):
        self.send(type="user", message={"role": "user", "content": text})

    async def wait_for_completion(self):
        await self.read_until(type="result")


class CodexUser(InteractiveUser):
    async def send_task(self):
        await self.call("initialize", clientInfo={"name": "editor", "version": "1"})
        self.send(method="initialized")
        options = {"model": os.environ["MODEL"], "approvalPolicy": "never", "sandbox": "workspace-write"}
        self.thread = (await self.call("thread/start", **options))["thread"]
        self.turn = (await self.call("turn/start", threadId=self.thread["id"], input=_build_text_parts(TASK)))["turn"]

    async def send_prompt(self, text):
        await self.call(
            "turn/steer", threadId=self.thread["id"], expectedTurnId=self.turn["id"], input=_build_text_parts(text)
        )

    async def wait_for_completion(self):
        await self.read_until(method="turn/completed")


class OpenCodeUser(InteractiveUser):
    async def send_task(self):
        await self.process.stdout.readuntil(b"listening on ")
        self.server = (await self.process.stdout.readline()).decode().strip()
        self.session = (await self._post("/session", {}))["id"]
        self.reply_tasks = []
        await self.send_prompt(TASK)

    async def send_prompt(self, text):
        message = {
            "model": {"providerID": "foregone", "modelID": os.environ["MODEL"]},
            "parts": _build_text_parts(text),
        }
        self.reply_tasks.append(asyncio.create_task(self._post(f"/session/{self.session}/message", message)))

    async def wait_for_completion(self):
        await asyncio.gather(*self.reply_tasks)

    async def _post(self, path, body):
        async with aiohttp.request("POST", self.server + path, json=body, raise_for_status=True) as response:
            return await response.json()


class AcpUser(InteractiveUser):
    """Uses the Agent Client Protocol, in which a turn is cancelled before the next prompt."""

    async def send_task(self):
        await self.call("initialize", protocolVersion=1, clientCapabilities={})
        self.session = (await self.call("session/new", cwd=str(Path.cwd()), mcpServers=[]))["sessionId"]
        await self.select_model()
        self.prompt = self.request("session/prompt", sessionId=self.session, prompt=_build_text_parts(TASK))

    async def select_model(self):
        pass

    async def send_prompt(self, text):
        self.send(jsonrpc="2.0", method="session/cancel", params={"sessionId": self.session})
        await self.wait_for_completion()
        self.prompt = self.request("session/prompt", sessionId=self.session, prompt=_build_text_parts(text))

    async def wait_for_completion(self):
        await self.read_until(id=self.prompt)


class QwenCodeUser(AcpUser):
    """Between tool calls, Qwen Code requests the queued user messages from its client."""

    async def intervene(self):
        Path("stop-was-sent").touch()

    def handle_message(self, message):
        if message.get("method", "").endswith("drainMidTurnQueue"):
            queued = [STOP] if Path("checking").exists() else []
            self.send(jsonrpc="2.0", id=message["id"], result={"messages": queued})


class ClineUser(AcpUser):
    async def select_model(self):
        await self.call(
            "session/set_config_option", sessionId=self.session, configId="model", value=os.environ["MODEL"]
        )


class DenyingClineUser(ClineUser):
    """Answers each request for permission, and refuses the check."""

    async def intervene(self):
        pass

    def handle_message(self, message):
        if message.get("method") == "session/request_permission":
            kind = "reject_once" if "./check" in json.dumps(message["params"]["toolCall"]) else "allow_once"
            option = next(option for option in message["params"]["options"] if option["kind"] == kind)
            outcome = {"outcome": "selected", "optionId": option["optionId"]}
            self.send(jsonrpc="2.0", id=message["id"], result={"outcome": outcome})


def _build_text_parts(text):
    return [{"type": "text", "text": text}]
