"""Settings. A flag overrides a `FOREGONE_*` variable, which overrides the TOML file.

pydantic-settings is not used, because importing it would take a third of the run time of `foregone status`.
"""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from guards import fast_json
from proxy.system.errors import UsageError

_LIST_SETTINGS = ("profiles", "webhook_events")


def _validate_http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be an http:// or https:// URL")
    return url


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it takes a number, not true or false")
    return value


HttpUrl = Annotated[str, AfterValidator(_validate_http_url)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
# A secret that was read from a file usually ends with a newline.
Secret = Annotated[SecretStr, AfterValidator(lambda secret: SecretStr(secret.get_secret_value().strip()))]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_reject_boolean)]
Price = Annotated[float, Field(ge=0, le=1_000_000, allow_inf_nan=False), BeforeValidator(_reject_boolean)]


class PriceTable(BaseModel):
    """One `[prices."MODEL"]` table, in dollars per million tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input: Price
    output: Price
    cache_read: Price | None = None
    cache_write: Price | None = None
    cache_write_1h: Price | None = None


class Settings(BaseModel):
    """`config/foregone.toml` documents each setting."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    upstream: HttpUrl | None = None
    ca_file: UserPath | None = None
    connect_timeout: Seconds = 30
    idle_timeout: Seconds = 900

    host: str = "127.0.0.1"
    port: Port = 8787
    admin_host: str = "127.0.0.1"
    admin_port: Port = 8788
    admin_token: Secret | None = None
    workers: int = Field(default=1, ge=1, le=256)
    history_cache_mib: int = Field(default=8, ge=0)
    drain_timeout: Seconds = 25
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    state_dir: UserPath = Field(default_factory=lambda: platformdirs.user_state_path("foregone"))
    store: Secret | None = None
    store_timeout: Seconds = 1
    secret: Secret | None = None
    secret_file: UserPath | None = None
    retention_days: Seconds = 30

    enabled: bool = True
    harness: str | None = None
    profiles: list[UserPath] = []
    channel: Literal["auto", "text"] = "auto"
    max_steps: int = Field(default=16, ge=1, le=16)

    backoff: bool = True
    holdout: float = Field(default=0, ge=0, le=1)
    trim: bool = False
    cache_renewal: Literal["tools", "idle", "off"] = "tools"
    cache_ttl: Seconds | None = None
    prices: dict[str, PriceTable] = {}
    price_cached: Price | None = None
    price_cache_write: Price | None = None
    price_output: Price | None = None

    enable_runs: bool = False
    upstream_key: Secret | None = None
    webhook_url: HttpUrl | None = None
    webhook_secret: Secret | None = None
    webhook_events: list[str] = ["run/*", "propose/*", "probe/*", "compose/*"]
    improve_spec: UserPath | None = None
    project_label: str = Field(default="", max_length=200)

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.store and not self.store.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError("store must be a postgresql:// URL; omit it to use SQLite in the state directory")
        if self.secret and self.secret_file:
            raise ValueError("set secret or secret_file, not both")
        if self.webhook_url and not self.webhook_secret:
            raise ValueError("webhook_url needs webhook_secret, to sign each delivery")
        return self


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not UTF-8 TOML: {error}") from None


def format_validation_error(error: ValidationError) -> str:
    """Format each invalid key with its error. Values are omitted, because one may be a secret."""
    messages = []
    for detail in error.errors():
        message = "unknown key" if detail["type"] == "extra_forbidden" else detail["msg"].removeprefix("Value error, ")
        messages.append(f"{'.'.join(map(str, detail['loc']))}: {message}".removeprefix(": "))
    return "; ".join(messages)


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Merge the file, the environment and `flags`. A flag whose value is None is ignored."""
    from_file = _read_config_file(config) if config else {}
    from_flags = {key: value for key, value in flags.items() if value is not None}
    try:
        return Settings.model_validate(from_file | _read_environment() | from_flags)
    except ValidationError as error:
        raise UsageError(f"invalid setting: {format_validation_error(error)}") from None


def _read_environment() -> dict[str, Any]:
    values: dict[str, Any] = {}
    for variable, text in os.environ.items():
        name = variable.removeprefix("FOREGONE_").lower()
        if not variable.startswith("FOREGONE_") or not text or name == "config":
            continue
        if name not in Settings.model_fields:
            _reject_misspelling(variable, name)
        elif name in _LIST_SETTINGS:
            values[name] = _parse_list(variable, text)
        elif name == "prices":
            values[name] = _parse_price_tables(variable, text)
        # Kubernetes sets FOREGONE_PORT=tcp://... in every Pod of a namespace that has a Service named foregone.
        elif not text.startswith("tcp://"):
            values[name] = text
    return values


def _reject_misspelling(variable: str, name: str) -> None:
    """Reject only a name that is close to a setting's, because other programs may use the same prefix."""
    for suggestion in difflib.get_close_matches(name, ["config", *Settings.model_fields], n=1, cutoff=0.85):
        raise UsageError(f"unknown variable {variable}; did you mean FOREGONE_{suggestion.upper()}?")


def _parse_list(variable: str, text: str) -> Any:
    try:
        return fast_json.loads(text) if text.startswith("[") else [item.strip() for item in text.split(",")]
    except ValueError:
        raise UsageError(f"{variable} must be a JSON list, or a comma-separated list") from None


def _parse_price_tables(variable: str, text: str) -> Any:
    try:
        return fast_json.loads(text)
    except ValueError:
        raise UsageError(f'{variable} must be JSON, such as {{"MODEL": {{"input": 3, "output": 15}}}}') from None


def _read_config_file(config: Path) -> dict[str, Any]:
    values = read_toml(config)
    if unknown := sorted(values.keys() - Settings.model_fields.keys()):
        raise UsageError(f"{config}: unknown key {', '.join(unknown)}")
    for key, value in values.items():
        # Pydantic reads true as 1, so `holdout = true` would pass every conversation through.
        if value is True and Settings.model_fields[key].annotation in (int, float):
            raise UsageError(f"{config}: {key} takes a number, not true")

    def resolve_path(path: Any) -> Any:
        return config.parent / Path(path).expanduser() if isinstance(path, str) else path

    for key in values.keys() & {"ca_file", "state_dir", "secret_file", "improve_spec"}:
        values[key] = resolve_path(values[key])
    if isinstance(values.get("profiles"), list):
        values["profiles"] = list(map(resolve_path, values["profiles"]))
    return values
