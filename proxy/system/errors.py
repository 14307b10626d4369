"""Errors that end a command or a request with a message instead of a traceback."""


class CommandError(Exception):
    """The command or a check failed."""

    exit_code = 1


class UsageError(CommandError):
    """A flag, setting or input file is invalid."""

    exit_code = 2


class MissingExtra(UsageError):
    def __init__(self, feature: str, extra: str) -> None:
        commands = f"pip install '.[{extra}]' or pipx install --force '.[{extra}]'"
        super().__init__(f"{feature} needs the {extra} extra: in a clone of Foregone, run {commands}")


class ProxyError(Exception):
    """An error that the proxy itself returns to the harness, in the request's dialect."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
