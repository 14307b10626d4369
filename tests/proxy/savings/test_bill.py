import hashlib
import json
from datetime import UTC, datetime, timedelta

import pytest

from proxy.savings.estimate import estimate_savings
from proxy.savings.logs import find_log_files
from proxy.state.settings import Settings
from tests.support.ledgers import run_foregone

START = datetime(2026, 11, 1, tzinfo=UTC)
PRICES = {"test-model": {"input": 10, "cache_read": 1, "cache_write": 12.5, "cache_write_1h": 20, "output": 50}}


def build_exchange(index, seconds, cached=0, written=0, *, uncached=0, is_long=False, is_answer=False, **options):
    """A user row at `seconds`, and the reply to it. The row is a tool result unless `prompt` is given."""
    result = {"type": "tool_result", "tool_use_id": f"c{index - 1}", "content": options.get("output", "ok")}
    call = {"type": "tool_use", "id": f"c{index}", "name": "Bash", "input": {"command": f"make {index}"}}
    usage = {"input_tokens": uncached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": written}
    usage |= {"output_tokens": 100, "cache_creation": {"ephemeral_1h_input_tokens": written * is_long}}
    reply = {"id": "msg_" + hashlib.sha256(b"%d" % index).hexdigest()[:24], "model": "test-model", "usage": usage}
    reply["content"] = "Done." if is_answer else [call]
    shared = {"sessionId": "s", "timestamp": (START + timedelta(seconds=seconds)).isoformat()}
    user = {"type": "user", "uuid": f"u{index}", "parentUuid": options.get("parent", f"a{index - 1}")}
    user |= {"message": {"content": options.get("prompt", [result])}, "permissionMode": options.get("mode")}
    return [
        shared | user,
        shared | {"type": "assistant", "uuid": f"a{index}", "parentUuid": f"u{index}", "message": reply},
    ]


def write_log(path, *exchanges):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(json.dumps(row) for exchange in exchanges for row in exchange))


def build_slow_tool(is_long=False, **options):
    """A tool runs for 11 minutes on 100,000 tokens."""
    cached = 100_000 * is_long
    return [
        build_exchange(0, 0, 0, 100_000, is_long=is_long, prompt="Build.", **options),
        build_exchange(1, 660, cached, 101_000 - cached, is_long=is_long, is_answer=True),
    ]


@pytest.fixture
def run_estimate(tmp_path):
    def run(*exchanges, prices=PRICES, **options):
        write_log(tmp_path / "log.jsonl", *exchanges)
        settings = Settings(prices=prices, **options)
        return estimate_savings(find_log_files([tmp_path]), settings, lambda count: None)["total"]

    return run


def test_the_baseline_is_the_reported_usage_and_renewal_prevents_its_miss(run_estimate):
    total = run_estimate(*build_slow_tool())

    expected = {"cache_read": 0, "first_write": 1.2625, "cache_miss": 1.25, "input": 0, "output": 0.01, "renewal": 0}
    assert (total["direct"]["usd"], total["direct"]["parts"]) == (2.5225, expected)
    assert (total["default"]["renewals"], total["default"]["parts"]["cache_miss"]) == (2, 0)
    assert total["default"]["usd"] == pytest.approx(1.2725 + 3 * 0.1, rel=0.01)


def test_wasted_renewals_after_the_last_answer_are_charged(run_estimate):
    total = run_estimate(*build_slow_tool())

    assert total["idle"]["renewals"] - total["default"]["renewals"] == 3
    assert total["idle"]["usd"] - total["default"]["usd"] == pytest.approx(3 * 0.101, rel=0.01)


def test_a_long_cache_is_not_renewed_unless_cache_ttl_replaces_it(run_estimate):
    recorded = run_estimate(*build_slow_tool(is_long=True))
    repriced = run_estimate(*build_slow_tool(is_long=True), cache_ttl=300)

    assert (recorded["direct"]["usd"], recorded["idle"]["renewals"]) == (2.13, 0)
    assert (repriced["direct"]["usd"], repriced["default"]["renewals"]) == (2.5225, 2)


def test_breakpoints_are_added_from_the_first_tool_result(run_estimate):
    opening = build_exchange(0, 0, uncached=50_000, prompt="Build.")
    later = [build_exchange(index, index, uncached=50_000, is_answer=index == 3) for index in (1, 2, 3)]

    total = run_estimate(opening, *later)

    assert total["direct"]["usd"] == 2.02
    assert total["default"]["usd"] == pytest.approx(0.5 + 0.625 + 2 * 0.05 + 0.02, rel=0.01)


def test_auto_mode_gets_renewals_but_no_plan_prompt(run_estimate):
    total = run_estimate(*build_slow_tool(mode="auto"))

    assert [reason["name"] for reason in total["remaining_calls"]] == ["reviewed"]
    assert total["foregone"]["input_tokens"] == total["direct"]["input_tokens"] + 2 * 100_000


def test_an_unpriced_model_has_no_dollar_figure(run_estimate):
    total = run_estimate(*build_slow_tool(), prices={})

    assert (total["direct"]["usd"], total["default"]["usd"], total["direct"]["unpriced_calls"]) == (None, None, 2)
    assert total["unpriced_models"] == ["test-model"]


def test_a_rewound_result_is_only_in_the_requests_of_its_own_branch(run_estimate):
    total = run_estimate(
        build_exchange(0, 0, prompt="Hello.", is_answer=True),
        build_exchange(1, 1, prompt="Read it."),
        build_exchange(2, 2, output="x" * 40_000, is_answer=True),
        build_exchange(3, 3, prompt="Build instead.", parent="a0"),
        build_exchange(4, 4, is_answer=True),
    )

    assert total["direct"]["calls"] == total["estimated_calls"] == 5
    assert 10_000 < total["direct"]["input_tokens"] < 11_000


def test_calls_that_a_forked_session_copied_are_billed_once(run_estimate, tmp_path):
    write_log(tmp_path / "fork.jsonl", *build_slow_tool())

    total = run_estimate(*build_slow_tool())

    assert (total["direct"]["usd"], total["duplicate_calls"]) == (2.5225, 2)


def test_without_arguments_the_command_reads_the_default_locations_and_names_an_unreadable_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_DATA_HOME", "PI_CODING_AGENT_DIR"):
        monkeypatch.delenv(variable, raising=False)
    write_log(tmp_path / ".claude/projects/a/log.jsonl", *build_slow_tool())
    (invalid_path := tmp_path / ".claude/projects/a/invalid.jsonl.gz").write_text("not gzip")

    text = run_foregone(Settings(state_dir=tmp_path / "state"), "estimate", "--no-plans")

    assert "unpriced for 2 calls" in text and f"Skipped: cannot read {invalid_path}" in text
    assert "a ceiling)" not in text and len(text.splitlines()) <= 24
