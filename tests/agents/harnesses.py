"""How each real harness is driven without a terminal, and the names and arguments of its tools.

The base URL configuration comes from `foregone setup`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from proxy.demo.scripted import ToolCall
from tests.agents import users
from tests.agents.users import User


@dataclass(frozen=True)
class Harness:
    profile: str
    allows: User
    denies: User
    """Refuses `./check` through the harness's own permission system."""
    stops: User
    shell: Callable[..., ToolCall]
    write: Callable[[str, str], ToolCall]
    edit: Callable[[str, str, str], ToolCall]
    timeout_arguments: dict = field(default_factory=dict)
    """The shell tool's arguments for a timeout of about a second, if it has any."""
    approval_arguments: dict = field(default_factory=dict)
    """The shell tool's arguments that make a sandboxed command require approval."""
    submit: ToolCall | None = None
    """The call that ends a task, where plain text does not."""
    model: str = "test-model"
    """Empty for the harness's default model."""
    install_name: str | None = None
    """The name for `tests/agents/install`, if it differs from `profile`."""
    environment: dict = field(default_factory=dict)
    """Variables that skip its first-run questions and disable its network requests."""


def make_call_builder(name, *keys, **fixed):
    return lambda *values, **extra_arguments: ToolCall(
        name, fixed | dict(zip(keys, values, strict=True)) | extra_arguments
    )


def make_shell_only_builders(shell):
    return {
        "shell": shell,
        "write": lambda path, line: shell(f"cat > {path} <<'END'\n{line}\nEND"),
        "edit": lambda path, old, new: shell(f"sed -i s/{old}/{new}/ {path}"),
    }


def build_patch_call(*lines):
    return ToolCall("apply_patch", "\n".join(["*** Begin Patch", *lines, "*** End Patch", ""]), freeform=True)


_pi_gate = 'export default pi => pi.on("tool_call", ({input}) => ({block: input.command === "./check"}))'
PI = Harness(
    "pi",
    allows=User('-p "$TASK"'),
    denies=User('-e ~/gate.js -p "$TASK"', prelude=f"echo '{_pi_gate}' > ~/gate.js"),
    stops=users.PiUser("--mode rpc"),
    shell=make_call_builder("bash", "command"),
    write=make_call_builder("write", "path", "content"),
    edit=lambda path, old, new: ToolCall("edit", {"path": path, "edits": [{"oldText": old, "newText": new}]}),
    timeout_arguments={"timeout": 1},
    environment={"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"},
)

_mini = '--exit-immediately -c mini.yaml -c environment.timeout=5 -c model.context_window=128000 -t "$TASK"'
MINI = Harness(
    "mini-swe-agent",
    allows=User(f"{_mini} -y"),
    denies=User(f"""{_mini} -c 'agent.whitelist_actions=["(?!./check)"]'""", stdin_text="Not that one.\n"),
    stops=users.InterruptingUser(f"{_mini} -y"),
    **make_shell_only_builders(make_call_builder("bash", "command")),
    submit=ToolCall("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}),
    environment={
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    },
)

_claude = "${MODEL:+--model $MODEL} --permission-mode acceptEdits --allowedTools Bash -p"
CLAUDE_CODE = Harness(
    "claude-code",
    allows=User(f'{_claude} "$TASK"'),
    denies=User(f"""{_claude} "$TASK" --disallowedTools 'Bash(./check)'"""),
    stops=users.ClaudeCodeUser(f"{_claude} --input-format stream-json --output-format stream-json --verbose"),
    shell=make_call_builder("Bash", "command"),
    write=make_call_builder("Write", "file_path", "content"),
    edit=make_call_builder("Edit", "file_path", "old_string", "new_string"),
    timeout_arguments={"timeout": 1000},
    model="",
    environment={"ANTHROPIC_API_KEY": "dummy", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
)

# Codex's sandbox creates and removes a mount point in each writable root, so parallel tests must not share /tmp as one.
_codex_options = "--disable plugins --disable apps -c sandbox_workspace_write.exclude_slash_tmp=true"
CODEX_EXEC = f"exec {_codex_options} -s workspace-write"
_codex = f'{CODEX_EXEC} "$TASK"'
_codex_rule = 'prefix_rule(pattern=["./check"], decision="forbidden")'
# `codex app-server` has no profile option.
_codex_server = "cp ~/.codex/{foregone.,}config.toml; codex app-server " + _codex_options
CODEX = Harness(
    "codex",
    allows=User(_codex),
    denies=User(_codex, prelude=f"mkdir -p ~/.codex/rules; echo '{_codex_rule}' > ~/.codex/rules/default.rules"),
    stops=users.CodexUser(start_command=_codex_server),
    **make_shell_only_builders(make_call_builder("exec_command", "cmd")),
    timeout_arguments={"yield_time_ms": 1000},
)

OPENCODE = Harness(
    "opencode",
    allows=User('run --pure "$TASK"'),
    denies=User('run --pure "$TASK"', prelude="""export OPENCODE_PERMISSION='{"bash": {"./check": "deny"}}'"""),
    stops=users.OpenCodeUser(start_command='foregone exec --upstream "$UPSTREAM" -- opencode serve --pure'),
    shell=make_call_builder("bash", "command"),
    write=make_call_builder("write", "filePath", "content"),
    edit=make_call_builder("edit", "filePath", "oldString", "newString"),
    timeout_arguments={"timeout": 1000},
    environment={f"OPENCODE_DISABLE_{part}": "1" for part in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")}
    | {"npm_config_offline": "true"},
)

DSH = Harness(
    "dsh",
    allows=User(),
    denies=User(),
    stops=User(
        prelude='echo "- insert: [{id: stopper, name: $FIXTURES/dsh_stop_plugin.mjs}]" > ~/stop.yml',
        start_command='dsh --profile headless --patch ~/stop.yml "$TASK"',
    ),
    shell=make_call_builder("bash", "command", description="Run a command"),
    write=make_call_builder("write", "file_path", "content"),
    edit=make_call_builder("edit", "file_path", "old_string", "new_string"),
    timeout_arguments={"timeoutMs": 1000},
    approval_arguments={"sandbox_permissions": "danger-full-access", "justification": "The check needs it."},
    environment={"DSH_TELEMETRY_DISABLED": "1"},
)

QWEN_CODE = Harness(
    "qwen-code",
    allows=User('--yolo "$TASK"'),
    denies=User("""--yolo "$TASK" --exclude-tools 'run_shell_command(./check)'"""),
    stops=users.QwenCodeUser("--yolo --acp"),
    shell=make_call_builder("run_shell_command", "command"),
    write=make_call_builder("write_file", "file_path", "content"),
    edit=make_call_builder("edit", "file_path", "old_string", "new_string"),
    timeout_arguments={"timeout": 1000},
    environment={"QWEN_USAGE_STATISTICS_ENABLED": "false"},
)

_openhands_program = 'cp "$FIXTURES/openhands_agent.py" agent.py'
OPENHANDS = Harness(
    "openhands",
    allows=User("allow", prelude=_openhands_program),
    denies=User("deny", prelude=_openhands_program),
    stops=User("stop", prelude=_openhands_program),
    shell=make_call_builder("terminal", "command"),
    write=make_call_builder("file_editor", "path", "file_text", command="create"),
    edit=make_call_builder("file_editor", "path", "old_str", "new_str", command="str_replace"),
    timeout_arguments={"timeout": 1},
    environment={"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENHANDS_SUPPRESS_BANNER": "1", "DO_NOT_TRACK": "1"},
)

_cline_editor = "export CLINE_PROVIDER=openai-compatible CLINE_API_KEY=$API_KEY"
CLINE = Harness(
    "cline",
    allows=User(),
    denies=users.DenyingClineUser(start_command="cline --acp --auto-approve false", prelude=_cline_editor),
    stops=users.ClineUser(start_command="cline --acp --auto-approve true", prelude=_cline_editor),
    shell=lambda command: ToolCall("run_commands", {"commands": [command]}),
    write=make_call_builder("editor", "path", "new_text"),
    edit=make_call_builder("editor", "path", "old_text", "new_text"),
    submit=ToolCall("submit_and_exit", {"summary": "The task has been completed.", "verified": True}),
    environment={"CLINE_NO_AUTO_UPDATE": "1", "CLINE_TELEMETRY_DISABLED": "1"},
)

# At least one for each dialect, and the one that needs signed receipts.
DEFAULT_HARNESSES = {harness.profile: harness for harness in (PI, MINI, CLAUDE_CODE, CODEX, OPENCODE)} | {
    # With this model, reminders and user messages go inside a result's text.
    "claude-code-sonnet-4-5": replace(CLAUDE_CODE, model="claude-sonnet-4-5"),
    # With this model, files are changed through a freeform tool.
    "codex-gpt-5.5": replace(
        CODEX,
        model="gpt-5.5",
        write=lambda path, line: build_patch_call(f"*** Add File: {path}", f"+{line}"),
        edit=lambda path, old, new: build_patch_call(f"*** Update File: {path}", "@@", f"-{old}", f"+{new}"),
    ),
}

HARNESSES = (
    DEFAULT_HARNESSES
    | {harness.profile: harness for harness in (DSH, QWEN_CODE, OPENHANDS, CLINE)}
    # Version 0.1 uses Chat Completions, and 0.2 uses Messages.
    | {"dsh-0.1": replace(DSH, install_name="dsh-0.1")}
)
