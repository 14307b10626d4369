"""Runs the demo scenario direct and through the proxy, and prints both runs."""

from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from proxy.demo import scenario
from proxy.demo.agent import Action, Turn, Workspace, run_agent
from proxy.demo.scripted import ScriptedModel
from proxy.relay.service import open_service
from proxy.reports import audit, verify
from proxy.state.settings import Settings
from proxy.system.errors import CommandError

_INTRODUCTION = """\
The model in this demo is scripted, so it shows how Foregone works and not what it saves.
The agent, its commands, the proxy and the ledger are real. Nothing leaves this machine.
"""

PrintLine = Callable[[str], None]


async def run_demo(print_line: PrintLine, persistent_settings: Settings | None) -> None:
    """The ledger is temporary, unless `persistent_settings` gives its state directory."""
    print_line(f"{_INTRODUCTION}\nTask: {scenario.TASK}")
    started_at = audit.parse_timestamp("0s")
    with TemporaryDirectory(prefix="foregone-demo-") as temporary:
        directory = Path(temporary)
        print_line("\n1. Direct")
        async with ScriptedModel(scenario.select_turn) as direct_model:
            direct = await _run_task(direct_model.url, directory / "direct", direct_model, print_line)
        print_line("\n2. Through Foregone")
        async with ScriptedModel(scenario.select_turn) as model:
            settings = _build_settings(model.url, directory / "state", persistent_settings)
            async with open_service(settings) as proxy:
                planned = await _run_task(f"{proxy.url}/v1", directory / "foregone", model, print_line)
        if planned != direct:
            raise CommandError("the agent did not run the same commands both times")
        print_line(f"\nModel calls: {len(direct_model.requests)} direct, {len(model.requests)} through Foregone.")
        print_line("The agent ran the same commands both times, and the test passes.")
        _print_ledger(settings, started_at, print_line)


def _build_settings(upstream: str, state_dir: Path, persistent_settings: Settings | None) -> Settings:
    """Ignore the environment, because a FOREGONE_* variable could name a production store or webhook."""
    overrides = (
        persistent_settings.model_dump(include={"state_dir", "secret", "secret_file"}) if persistent_settings else {}
    )
    settings = Settings.model_construct(upstream=upstream, port=0, log_level="warning", state_dir=state_dir)
    return settings.model_copy(update=overrides)


async def _run_task(url: str, directory: Path, model: ScriptedModel, print_line: PrintLine) -> list[str]:
    """Return one line for each tool call of the agent, with its outcome."""
    directory.mkdir()
    workspace = Workspace(directory)
    for path, content in scenario.FILES.items():
        workspace.write_file(path, content)
    printer = _TurnPrinter(model, print_line)
    actions: list[Action] = []
    async for turn in run_agent(url, scenario.TASK, workspace):
        printer.print_turn(turn)
        actions += turn.actions
    if (test := workspace.run_command(scenario.TEST_COMMAND)).return_code:
        raise CommandError(f"the test still fails:\n{test.stderr}")
    return list(map(_format_action, actions))


class _TurnPrinter:
    def __init__(self, model: ScriptedModel, print_line: PrintLine) -> None:
        self._model, self._print_line = model, print_line
        self._remaining_steps: list[str] = []

    def print_turn(self, turn: Turn) -> None:
        if turn.is_substituted:
            self._remaining_steps.pop(0)
            self._print_rows("Foregone", map(_format_action, turn.actions))
            return
        self._print_rows("Foregone", [f"the guard fails, so {step} is not run" for step in self._remaining_steps])
        request = self._model.requests[-1]
        self._remaining_steps = [
            _format_call(step["tool"], step["args"]) for step in scenario.extract_steps(scenario.select_turn(request))
        ]
        text_lines = [f'"{turn.text}"'] if turn.text else []
        plan_lines = [f"plans {', then '.join(self._remaining_steps)}"] if self._remaining_steps else []
        self._print_rows(
            f"model call {request.turns + 1}", [*text_lines, *map(_format_action, turn.actions), *plan_lines]
        )

    def _print_rows(self, label: str, lines: Iterable[str]) -> None:
        for index, line in enumerate(lines):
            self._print_line(f"   {'' if index else label:<14}{line}")


def _format_action(action: Action) -> str:
    code = action.result.return_code
    return f"{_format_call(action.tool, action.arguments):<32}{f'failed (exit {code})' if code else 'ok'}"


def _format_call(tool: str, arguments: dict[str, str]) -> str:
    return f"`{arguments['command']}`" if tool == "bash" else f"{tool} {arguments['path']}"


def _print_ledger(settings: Settings, since: str | None, print_line: PrintLine) -> None:
    print_line("\n3. The ledger")
    for row in audit.iter_rows(settings, [], audit.Filter(since, None, None, None, None)):
        detail = f"and certified, outcome: {row.outcome}" if row.certified else f"to the model: {row.reason}"
        print_line(f"   {row.tool:<6}{row.decision} {detail}")
    report = verify.verify_ledger(settings)
    for line in verify.render_report(report):
        print_line(f"   {line}")
    if not report["ok"]:
        raise CommandError("the ledger did not verify")
