"""Scenarios of an unread standard output, and of system clock jumps."""

import subprocess
import time
from pathlib import Path

from bench.faults.agents import ALLOW_UNFOLDED_STEPS, Agents, get_footprint, plan_two_steps, stop_proxy
from bench.faults.load import NonRecordingModel


async def run_unread_output(deployment, conversations=4000):
    """The default number of conversations exceeds the limit on queued output lines."""
    deployment.upstream = (await deployment.enter_async_context(NonRecordingModel(plan_two_steps))).url
    serve = await deployment.serve(stdout=subprocess.PIPE)
    agents = Agents(deployment, serve)
    with serve.process.stdout:
        async with agents.run_in_background(count=16, pause=0):
            await agents.wait_until_finished(conversations, seconds=600)
        results, stop_started = get_footprint(serve), time.monotonic()
        await stop_proxy(serve)
    assert len(agents.served) == 2 * agents.finished
    results |= {
        "stop_s": round(time.monotonic() - stop_started, 1),
        "warned": "missing from standard output" in serve.stderr,
    }
    return results | agents.check_ledger()


def build_faketime_environment(offset_file):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    assert library, "this needs libfaketime: apt-get install faketime"
    return {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(offset_file),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
    }


def set_clock(offset_file, offset):
    temporary_file = offset_file.with_suffix(".new")
    temporary_file.write_text(offset)
    temporary_file.replace(offset_file)


async def run_clock_jumps(deployment):
    """Each jump occurs under load, and between one conversation's plan and its first step."""
    offset_file = deployment.state_dir.with_name("offset")
    set_clock(offset_file, "+0")
    await deployment.start_provider(plan_two_steps, ALLOW_UNFOLDED_STEPS)
    serve = await deployment.serve(env=build_faketime_environment(offset_file))
    agents, served_across = Agents(deployment, serve), {}
    jumps = {"+10 min": "+10m", "+2 h": "+130m", "-2 h": "+10m", "+400 days": "+400d", "-10 years": "-9y"}
    async with agents.run_in_background():
        for jump, offset in jumps.items():
            agent = agents.create_agent()
            await agents.run_turn(agent)
            set_clock(offset_file, offset)
            served_across[jump] = bool((await agents.run_turn(agent)).step)
            await agents.wait_until_served()
    await stop_proxy(serve)
    assert served_across["+10 min"] and not served_across["+2 h"]
    return {"served_across": served_across} | agents.check_ledger()
