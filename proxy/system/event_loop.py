"""Running a command's coroutine, on uvloop except on Windows."""

import sys
from collections.abc import Coroutine
from typing import Any

if sys.platform == "win32":
    from asyncio import run as _run
else:
    from uvloop import run as _run


def run[T](main: Coroutine[Any, Any, T]) -> T:
    return _run(main)
