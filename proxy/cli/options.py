"""Options that several commands share. A dataclass of options is a group, which a command takes as one parameter."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from proxy.system.errors import UsageError

if TYPE_CHECKING:
    from ledger.keys import Keys
    from ledger.storage.store import Session
    from proxy.state.settings import Settings

Config = Annotated[Path | None, typer.Option("--config", envvar="FOREGONE_CONFIG", help="A TOML file of settings.")]
StateDir = Annotated[Path | None, typer.Option("--state-dir", help="The directory of the secret and the SQLite store.")]
Store = Annotated[str | None, typer.Option("--store", help="A postgresql:// URL, instead of the SQLite store.")]
# A list, because the parser would silently keep only the last value of a repeated flag.
Upstream = Annotated[list[str] | None, typer.Option("--upstream", help="The base URL that the agent used before.")]
Harness = Annotated[str | None, typer.Option("--harness", help="The profile to use, instead of recognising one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def get_single_upstream(urls: list[str] | None) -> str | None:
    """A second provider would receive the first one's credential. The error omits `urls`, which may contain a key."""
    if urls and len(urls) > 1:
        raise UsageError(f"--upstream was given {len(urls)} times; pass it once, and run one proxy per provider")
    return urls[0] if urls else None


@dataclass
class ConfigOptions:
    """The options that locate the settings, for a command that needs no store."""

    state_dir: StateDir = None
    config: Config = None

    def load_settings(self, **flags: Any) -> Settings:
        from proxy.state.settings import load_settings

        return load_settings(**vars(self), **flags)


@dataclass
class StoreOptions(ConfigOptions):
    """The options that locate the settings and the store."""

    store: Store = None

    def load_existing_settings(self, **flags: Any) -> Settings:
        """Load the settings and require that their store exists, for a command that must not create one."""
        from proxy.state.stores import require_store

        require_store(settings := self.load_settings(**flags))
        return settings

    def open_snapshot(self) -> AbstractContextManager[tuple[Session, Keys]]:
        from proxy.state.stores import read_store

        return read_store(self.load_existing_settings())


def flatten_option_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `command` for Typer, replacing each dataclass parameter with the dataclass's fields."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: flatten_option_groups(parameters[name].annotation)
        for name in parameters
        if is_dataclass(parameters[name].annotation)
    }
    flattened = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name in parameters
        for parameter in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameters[name]])
    ]

    def call_command(**arguments: Any) -> Any:
        return command(
            **{name: groups[name](**arguments) if name in groups else arguments[name] for name in parameters}
        )

    call_command.__name__, call_command.__doc__ = command.__name__, command.__doc__
    call_command.__signature__ = inspect.Signature(flattened)  # type: ignore[attr-defined]
    return call_command
