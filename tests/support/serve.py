"""A real `foregone serve` process, on free loopback ports."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TOKEN = "the-admin-token-of-the-tests"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
FOREGONE = (sys.executable, "-m", "proxy")
_TIMEOUT_SECONDS = 60


class Serve:
    """`with Serve(provider.url, state_dir, workers=2) as serve:` provides `serve.url` and `serve.admin_url`.

    Settings are passed as FOREGONE_* variables. After `stop` or `kill`, `start` reuses the ports and the state, and
    appends to the output. Every method blocks: if the provider shares the test's loop and a stream is open, stop with
    `await asyncio.to_thread(serve.stop)`.
    """

    def __init__(self, upstream, state_dir, *, env=None, stdout=None, command=(*FOREGONE, "serve"), **settings):
        defaults = {"port": 0, "admin_port": 0, "admin_token": TOKEN, "store_timeout": 10, "backoff": False}
        self.settings = defaults | {"upstream": upstream, "state_dir": state_dir} | settings
        self._env, self._stdout, self._command = env or {}, stdout, command
        self._output = tempfile.TemporaryDirectory(prefix="foregone-serve-")
        self.stdout_path, self.stderr_path = Path(self._output.name, "stdout"), Path(self._output.name, "stderr")
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.kill()

    @property
    def env(self):
        variables = {
            f"FOREGONE_{name.upper()}": str(value) for name, value in self.settings.items() if value is not None
        }
        return os.environ | self._env | variables

    def launch(self):
        """Start the process without waiting, and return the offset in standard error at which its output begins."""
        with self.stdout_path.open("ab") as stdout, self.stderr_path.open("ab") as stderr:
            offset = stderr.tell()
            self.process = subprocess.Popen(
                self._command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=self._stdout or stdout,
                stderr=stderr,
                start_new_session=True,
            )
        return offset

    def start(self):
        offset = self.launch()
        try:
            self._read_urls(self._wait_for_banner(offset))
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(_TIMEOUT_SECONDS)

    def kill(self):
        """Send SIGKILL to the process and its workers."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def run(self, *arguments):
        """Run another command with the same settings."""
        return subprocess.run([*FOREGONE, *map(str, arguments)], env=self.env, capture_output=True, text=True)

    @property
    def stdout(self):
        return self.stdout_path.read_text()

    @property
    def stderr(self):
        return self.stderr_path.read_text()

    def read_records(self, event=None):
        """Return the records printed so far, which are complete after `stop`. With `event`, return its payloads."""
        records = [json.loads(line) for line in self.stdout.split("\n")[:-1]]
        return [record["payload"] for record in records if record["event"] == event] if event else records

    def _wait_for_banner(self, offset):
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while "Foregone is ready" not in (output := self.stderr_path.read_bytes()[offset:].decode()):
            assert self.process.poll() is None, self.stderr
            assert time.monotonic() < deadline, f"not ready after {_TIMEOUT_SECONDS} s: {output}"
            time.sleep(0.01)
        return output.partition("Foregone is ready")[2]

    def _read_urls(self, banner):
        urls = re.findall(r"(http://\S+?:(\d+))\b", banner)
        (self.url, self.settings["port"]), (self.admin_url, self.settings["admin_port"]) = urls[0], urls[-1]
