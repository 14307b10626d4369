"""Process setup for a server: signals, resource limits and runtime tuning."""

import asyncio
import ctypes
import gc
import importlib
import resource
import signal
import sys
from contextlib import suppress

# macOS reports an infinite hard limit, but only accepts a finite value such as this.
_OPEN_FILES_IF_UNLIMITED = 10_240
_GC_THRESHOLD = 10_000
_SWITCH_INTERVAL_SECONDS = 0.0002
_TRIM_THRESHOLD_BYTES = 16 * 1024 * 1024
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def import_structlog_without_rich() -> None:
    """structlog imports Rich if it is installed, for a console renderer that a server does not use."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        importlib.import_module("structlog")
        del sys.modules["rich"]


def tune_runtime() -> None:
    """Tune the interpreter and the allocator. Call this once, after startup."""
    # The writer thread reacquires the GIL after each statement. At the default 5 ms, a busy loop causes store timeouts.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    # Requests allocate many objects and almost no cycles, and objects created at startup are never freed.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    # By default glibc unmaps a large body's pages after each request, and page-faults them again for the next.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _TRIM_THRESHOLD_BYTES // 2)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def create_stop_event() -> asyncio.Event:
    """Return an event that SIGTERM or SIGINT sets."""
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    return stop


def raise_open_file_limit() -> None:
    """Raise the soft limit to the hard limit: each stream uses two descriptors, and the default is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _OPEN_FILES_IF_UNLIMITED if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
