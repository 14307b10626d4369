"""Claude Code in auto mode runs a command that outlasts the provider's cache."""

import os
from pathlib import Path

import pytest

from tests.agents import rig
from tests.agents.harnesses import CLAUDE_CODE
from tests.agents.session import Session, SessionModel, get_modes, run_scenario
from tests.agents.users import TASK
from tests.support.billing import BillingProvider
from tests.support.provider import Rules

pytestmark = pytest.mark.agents

CACHE_TTL = 12
COMMAND_SECONDS = 14


async def run_slow_command(_, directory):
    os.chdir(directory / "repo")
    Path("check").write_text(f"#!/bin/sh\nsleep {COMMAND_SECONDS}\n")
    model = SessionModel({TASK: [CLAUDE_CODE.shell("./check")]})
    os.environ["FOREGONE_CACHE_TTL"] = str(CACHE_TTL)
    provider = BillingProvider(model, rules=Rules(own_turns_only=False), cache_ttl=CACHE_TTL)
    async with provider, rig.serve_proxy(provider.url):
        exit_code, _ = await Session(provider).run_harness(CLAUDE_CODE, '-p "$TASK" --permission-mode auto')
        modes = await get_modes()
    first, second = [
        charge for charge in provider.charges if any(charge.request is each for each in model.requests[TASK])
    ]
    return {
        "exit_code": exit_code,
        "modes": modes,
        "refusals": provider.refusals,
        "gap_seconds": second.started_at - first.started_at,
        "written_tokens": first.usage.cached + first.usage.cache_write,
        "read_tokens": second.usage.cached,
        "renewal_writes": [charge.usage.cache_write for charge in provider.charges if charge.is_renewal],
    }


def test_request_after_a_slow_command_reads_the_cache(tmp_path):
    outcome = run_scenario(run_slow_command, None, tmp_path, CLAUDE_CODE)
    assert (outcome["exit_code"], outcome["refusals"], outcome["modes"]["reviewed"]) == (0, [], 1)
    assert outcome["gap_seconds"] > CACHE_TTL
    assert outcome["read_tokens"] == outcome["written_tokens"] > 0
    assert set(outcome["renewal_writes"]) == {0}
