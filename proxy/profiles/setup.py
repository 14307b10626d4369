"""Renders a profile's setup template for one proxy URL."""

import re
import textwrap

from guards.receipts.profile import Profile, Setup
from proxy.state.settings import Settings
from proxy.system.errors import UsageError

# The URL is pasted into shell, JSON and TOML text, so it must not contain their metacharacters.
_PLAIN_URL = re.compile(r"https?://[\w\[][\w.:/@%\[\]-]*", re.ASCII)
_VARIABLES = {
    "API_KEY": "your provider's key",
    "MODEL": "the model's name",
    "UPSTREAM": "your provider's base URL",
    "TASK": "the task description",
}


def get_local_url(settings: Settings) -> str:
    host = "127.0.0.1" if settings.host in ("0.0.0.0", "::") else settings.host
    return f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"


def render_setup(profile: Profile, url: str) -> Setup:
    """Adds no `/v1` to `url`: the upstream is unknown here, and one without a version segment would receive it."""
    if not _PLAIN_URL.fullmatch(url):
        raise UsageError("--url must be a plain http:// or https:// URL, such as http://127.0.0.1:8787")
    base_url = url.rstrip("/")

    def expand_template(text: str) -> str:
        return text.strip().replace("{url}", base_url).replace("{root}", base_url.removesuffix("/v1"))

    steps = profile.setup.steps or "# Set the agent's base URL to {url}"
    return Setup(steps=expand_template(steps), start=expand_template(profile.setup.start), limits=profile.setup.limits)


def format_script(setup: Setup) -> str:
    """Everything but the steps is a comment, so that the script can be pasted into a shell."""
    commands = setup.steps + setup.start
    variables = [f"${name} is {description}." for name, description in _VARIABLES.items() if f"${name}" in commands]
    start = f"# Then start it:\n{textwrap.indent(setup.start, '#   ')}" if setup.start else ""
    limits = [textwrap.fill(limit, 100, initial_indent="# - ", subsequent_indent="#   ") for limit in setup.limits]
    sections = [
        "\n".join(f"# {line}" for line in variables),
        setup.steps,
        start,
        "\n".join(["# Limits:", *limits]) if limits else "",
    ]
    return "\n\n".join(filter(None, sections))
