"""The `$SHELL` of `foregone exec`: it runs the real shell, then prints a signed line with the exit code.

`install` copies this file, so it may import only the standard library. It starts once per command, so it keeps
its imports minimal.
"""

import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

_COMMAND_FLAGS = (("-c",), ("-lc",), ("-l", "-c"))
# Programs run these to read the user's environment, and parse the entire output.
_ENVIRONMENT_DUMPS = ("env", "env -0", "printenv", "printenv -0", "export", "export -p", "set")


def install(directory: Path, key: bytes, real_shell: str) -> Path:
    """Write the wrapper, which contains `key` and is readable by its owner alone."""
    import shlex
    from pathlib import Path

    directory = directory.absolute()
    program, wrapper = directory / "sign.py", directory / "bash"
    source = f"{Path(__file__).read_text(encoding='utf-8')}\n\nrun_shell({key!r}, {real_shell!r}, *sys.argv[1:])\n"
    # A `#!` line cannot contain an interpreter path that is long or has spaces.
    launcher = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-ISB", str(program)])} "${{LC_CTYPE-}}" "$@"\n'
    for path, text in ((program, source), (wrapper, launcher)):
        path.touch(mode=0o700)
        path.write_text(text, encoding="utf-8")
    return wrapper


def run_shell(key: bytes, real_shell: str, locale: str, *arguments: str) -> None:
    # With SHELL restored, nested shells do not sign.
    os.environ["SHELL"] = real_shell
    os.environ["LC_CTYPE"] = locale  # Python's locale coercion changes it at startup.
    if not locale:
        del os.environ["LC_CTYPE"]
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a child would inherit that.
        signal.signal(signal_number, signal.SIG_DFL)
    if arguments[:-1] not in _COMMAND_FLAGS or arguments[-1].strip() in _ENVIRONMENT_DUMPS or os.isatty(1):
        os.execvp(real_shell, [real_shell, *arguments])
    code, was_signalled = _run_and_wait([real_shell, *arguments])
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    # A command that received a signal may still exit 0, which does not mean success.
    if not was_signalled:
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        _print_receipt(key, arguments[-1], code)
    os._exit(code)


def _run_and_wait(command: list[str]) -> tuple[int, bool]:
    """The exit code (negative for a signal), and whether a signal was forwarded to the command."""
    forwarded_signals = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded_signals)
    child = os.posix_spawnp(command[0], command, os.environ, setsigmask=mask)
    watcher = _kill_if_orphaned(child)
    received_signals = []

    def forward_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        try:
            os.kill(child, signal_number)
        except ProcessLookupError:
            return

    for signal_number in forwarded_signals:
        signal.signal(signal_number, forward_signal)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    status = os.waitpid(child, 0)[1]
    os.kill(watcher, signal.SIGKILL)
    os.waitpid(watcher, 0)
    return os.waitstatus_to_exitcode(status), bool(received_signals)


def _kill_if_orphaned(child: int) -> int:
    """SIGKILL cannot be forwarded, so a watcher process kills `child` if this process exits first."""
    read_end, write_end = os.pipe()
    watcher = os.fork()
    if watcher == 0:
        try:
            os.close(write_end)
            os.read(read_end, 1)
            os.kill(child, signal.SIGKILL)
        finally:
            os._exit(0)
    return watcher


def _print_receipt(key: bytes, command: str, code: int) -> None:
    import hmac
    import time

    fields = f"{code} {int(time.time())} {os.urandom(12).hex()}"
    signature = hmac.digest(key, os.fsencode(command) + b"\0" + fields.encode(), "sha256").hex()
    try:
        # The final space shows the reader whether the harness trimmed the output.
        os.write(1, f"\n<HARNESSMM_RECEIPT>{fields} {signature}</HARNESSMM_RECEIPT> \n".encode())
    except OSError:
        return  # Standard output is closed; the exit code must still be the command's.
