"""Fuzzes one of Foregone's parsers: `python -m tests.fuzz TARGET [SECONDS]`, after `pip install ".[fuzz]"`.

A failing input is saved in the current directory as `crash-...`. Give that file instead of SECONDS to run it again.
"""

import argparse
import importlib
import sys
from pathlib import Path

import atheris

from tests.fuzz.choices import Choices

TARGETS = ("framing", "replies", "plans", "receipts", "requests", "logs")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", choices=TARGETS)
parser.add_argument("seconds", nargs="?", default="60")
options = parser.parse_args()

with atheris.instrument_imports(include=["guards", "ledger", "proxy"]):
    target = importlib.import_module(f"tests.fuzz.{options.target}")

limit = options.seconds if Path(options.seconds).is_file() else f"-max_total_time={options.seconds}"
flags = [limit, "-max_len=512", "-len_control=0", "-timeout=20", "-verbosity=0", "-print_final_stats=1"]
atheris.Setup([sys.argv[0], *flags], lambda data: target.check(Choices(data)))
atheris.Fuzz()
