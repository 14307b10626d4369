"""An attempt: one execution of an agent in a copy of a project, with metered model calls."""

import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from guards.plans.revision import Revision
from guards.receipts.signed import SigningKey
from ledger.events import CallCompleted
from ledger.writer.ledger import Ledger
from proxy.attempts import shell_wrapper
from proxy.attempts.gateway import Gateway
from proxy.attempts.launcher import build_agent_environment
from proxy.attempts.models import AgentSpec, expand_placeholders
from proxy.attempts.processes import ProcessResult, build_reduced_environment, hide_variable, run_command
from proxy.attempts.trees import copy_overlay, copy_tree, remove_tree, run_in_thread
from proxy.pipeline import Caller
from proxy.relay import Relay, open_relay, serve_socket
from proxy.state.settings import Settings
from proxy.system.sockets import bind, get_socket_url

AGENT_LOG_NAME = "agent.log"

_DRAIN_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Attempt:
    id: str
    spec: AgentSpec
    task: str
    working_directory: Path
    """The copy of the project. The agent's log and shell wrapper are written to its parent."""
    revision: Revision | None = None
    has_tokens: Callable[[], bool] = lambda: True
    """Called before each model call. The attempt is terminated when it returns False."""
    on_call: Callable[[CallCompleted], None] = lambda call: None


@dataclass(frozen=True, slots=True)
class AttemptResult:
    exit: ProcessResult
    calls: list[CallCompleted]
    out_of_tokens: bool


def generate_attempt_id() -> str:
    return "att-" + secrets.token_hex(8)


def count_tokens(call: CallCompleted) -> int:
    return usage["input"] + usage["output"] if (usage := call["usage"]) else 0


class AttemptRunner:
    """Runs any number of attempts, sequentially or concurrently, through one relay."""

    def __init__(self, relay: Relay, upstream_key: str | None, receipt_key: bytes) -> None:
        self._relay = relay
        self._upstream_key = upstream_key
        self._receipt_key = receipt_key

    async def run(self, attempt: Attempt) -> AttemptResult:
        calls: list[CallCompleted] = []

        def record_call(call: CallCompleted) -> None:
            calls.append(call)
            attempt.on_call(call)

        caller = Caller(attempt.id, attempt.revision, record_call, attempt.has_tokens)
        gateway = Gateway(self._relay, self._upstream_key, caller, attempt.has_tokens)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._relay.pipeline.cancel_renewals, attempt.id)
            listener = stack.enter_context(bind("127.0.0.1", 0))
            await stack.enter_async_context(serve_socket(gateway.handle_request, listener, _DRAIN_SECONDS))
            try:
                process_result = await self._run_agent(attempt, gateway, get_socket_url(listener))
            finally:
                gateway.is_open = False
        return AttemptResult(process_result, calls, gateway.out_of_tokens.is_set())

    async def _run_agent(self, attempt: Attempt, gateway: Gateway, url: str) -> ProcessResult:
        spec, directory = attempt.spec, attempt.working_directory
        values = {"task": attempt.task, "url": url, "key": gateway.token}
        shell = shell_wrapper.install(directory.parent, self._receipt_key, shutil.which("bash") or "/bin/sh")
        variables = {name: expand_placeholders(value, values) for name, value in spec.env.items()}
        agent_path = self._relay.upstream.agent_path
        environment = build_agent_environment(url, build_reduced_environment(spec) | variables, agent_path)
        environment |= {"OPENAI_API_KEY": gateway.token, "ANTHROPIC_API_KEY": gateway.token, "SHELL": str(shell)}
        command = [expand_placeholders(argument, values) for argument in spec.agent]
        log_path = directory.with_name(AGENT_LOG_NAME)
        return await run_command(command, directory, environment, log_path, spec.timeout, gateway.out_of_tokens)


@asynccontextmanager
async def open_attempt_runner(settings: Settings, ledger: Ledger) -> AsyncIterator[AttemptRunner]:
    """The runner sends `settings.upstream_key` to `settings.upstream` only."""
    hide_variable("FOREGONE_UPSTREAM_KEY")
    receipt_key = secrets.token_bytes(32)
    upstream_key = settings.upstream_key.get_secret_value() if settings.upstream_key else None
    async with open_relay(settings, ledger, SigningKey(receipt_key)) as relay:
        yield AttemptRunner(relay, upstream_key, receipt_key)


@asynccontextmanager
async def create_temporary_copy(project: Path, copy: Path, excluded: Path | None = None) -> AsyncIterator[Path]:
    """Create `copy` and remove it on exit. `excluded` is the state directory, which can be inside `project`."""
    copy = copy.absolute()
    try:
        await run_in_thread(copy_tree, project, copy, excluded)
        yield copy
    finally:
        await run_in_thread(remove_tree, copy)


def get_acceptance_log_path(copy: Path, number: int) -> Path:
    return copy.with_name(f"{copy.name}-{number}.log")


async def run_acceptance_commands(
    copy: Path, commands: Sequence[Sequence[str]], spec: AgentSpec, overlay: Path | None = None
) -> list[ProcessResult]:
    """Add the files under `overlay` to `copy`, then run every command there. Logs are written to its parent."""
    if overlay:
        await run_in_thread(copy_overlay, overlay.resolve(), copy)
    environment = build_reduced_environment(spec)
    return [
        await run_command(command, copy, environment, get_acceptance_log_path(copy, number), spec.accept_timeout)
        for number, command in enumerate(commands, 1)
    ]
