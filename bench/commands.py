"""Wall time of the fast commands, relative to Python's startup: python -m bench.commands"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from proxy.attempts import shell_wrapper

FOREGONE = [sys.executable, "-m", "proxy"]
ROUNDS = 15
SCRIPTS = {"no output": "true", "100 MB of output": "head -c 100000000 /dev/zero"}


def run_to_completion(command):
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def read_output(command):
    subprocess.run(command, stdout=subprocess.PIPE, check=True)


def wait_until_ready(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as serve:
        assert b"ready" in serve.stderr.readline()
        serve.kill()


def measure_milliseconds(run_command, command):
    started = time.perf_counter()
    run_command(command)
    return (time.perf_counter() - started) * 1000


def main():
    with tempfile.TemporaryDirectory() as directory:
        state = ["--state-dir", directory]
        run_to_completion([*FOREGONE, "demo", *state])
        serve = ["serve", "--upstream", "http://127.0.0.1:9/v1", "--port", "0", "--admin-port", "0"]
        commands = {
            "python": (run_to_completion, [sys.executable, "-c", ""]),
            "--help": (run_to_completion, [*FOREGONE, "--help"]),
        }
        commands |= {
            name: (run_to_completion, [*FOREGONE, name, *state]) for name in ("status", "audit", "export", "verify")
        }
        commands["serve, until ready"] = wait_until_ready, [*FOREGONE, *serve, *state]
        shells = {"bash": "bash", "the shell wrapper": shell_wrapper.install(Path(directory), bytes(32), "/bin/bash")}
        for title, script in SCRIPTS.items():
            commands |= {f"{name}, {title}": (read_output, [shell, "-c", script]) for name, shell in shells.items()}
        rounds = [
            {name: measure_milliseconds(*invocation) for name, invocation in commands.items()} for _ in range(ROUNDS)
        ]
    medians = {name: statistics.median(times[name] for times in rounds) for name in commands}
    for name, median in medians.items():
        print(f"{name}: {median:.0f} ms, {median / medians['python']:.1f} times Python's startup")


if __name__ == "__main__":
    main()
