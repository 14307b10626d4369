import csv
import io
import itertools
import json
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from ledger.records import format_timestamp
from ledger.storage.store import insert
from ledger.verification.sources import scan_log
from proxy.cost.format import format_cost_report, write_csv
from proxy.cost.logs import add_logs
from proxy.cost.report import GROUPINGS, CostAccumulator, build_cost_report, load_cost_report
from proxy.cost.store import iter_cost_records
from proxy.state.prices import get_price_book
from proxy.state.settings import Settings
from proxy.state.stores import load_keys, open_store
from tests.compat.replay import extract_state, read_compressed
from tests.support.ledgers import build_call_completed
from tests.support.serve import FOREGONE

PRICES = {"input": 10, "cache_read": 1, "cache_write": 20, "cache_write_1h": 40, "output": 100}
PRICE_BOOK = get_price_book(Settings(prices={"scripted": PRICES}))
START = datetime(2027, 1, 4, 12, tzinfo=UTC)
RECORD_NUMBERS = itertools.count()


def make_timestamp(seconds):
    return format_timestamp(START + timedelta(seconds=seconds))


def make_record(seconds, event, payload):
    identity = {"id": f"led-{next(RECORD_NUMBERS):064x}", "version": "harness2-ledger/v3"}
    return identity | {"event": event, "recordedAt": make_timestamp(seconds), "payload": payload}


def make_usage(cached, written, uncached=0, output=0):
    return {"input": cached + written + uncached, "cached": cached, "cacheWrite": written, "output": output}


def make_call(seconds, usage, **fields):
    defaults = {"dialect": "messages", "addedBytes": 0, "durationMs": 0, "toolsDigest": "t", "systemDigest": "s"}
    return make_record(seconds, "call/completed", build_call_completed(usage=usage, **defaults | fields).payload)


def make_event(seconds, event, **fields):
    return make_record(seconds, event, {"conversation": "conv-1", "harness": "pi", "model": "scripted"} | fields)


def get_nonzero(amounts):
    return {name: amount for name, amount in amounts.items() if amount}


LABELS = {"user": "alice", "project": "shop", "session": "one"}
RECORDS = [
    make_call(0, make_usage(0, 100_000, 1000, 2000), addedBytes=4000, schemaBytes={"bash": 400}, **LABELS),
    make_call(100, make_usage(0, 50_000), conversation="subagent", schemaBytes={"bash": 400}, user="bob"),
    make_event(270, "cache/renewed", status=200, usage=make_usage(100_000, 0)),
    make_call(500, make_usage(100_000, 10_000), schemaBytes={"bash": 400}, resultBytes={"bash": 40_000}, **LABELS),
    make_call(790, None, status=529, **LABELS),
    make_call(900, make_usage(0, 120_000), retry=True, **LABELS),
    make_call(910, make_usage(20_000, 30_000), **LABELS),
    make_event(910, "view/trimmed", results=4),
]


def test_the_parts_add_up_and_each_miss_has_its_cause():
    report = build_cost_report(RECORDS, PRICE_BOOK)
    total = report["total"]
    parts = {"cache_read": 0.12, "first_write": 3.4, "input": 0.01, "output": 0.2, "cache_miss": 2.8, "renewal": 0.1}
    assert (total["usd"], total["parts"]) == (6.63, parts)
    assert get_nonzero(total["misses"]) == {"expired": 2.2, "trimmed": 0.6}
    assert total["foregone"] == pytest.approx({"renewals": 0.1, "plan_prompt": 0.0199, "retries": 2.4}, abs=1e-5)
    assert (total["calls"], total["failed_calls"], total["renewal_calls"]) == (7, 1, 1)
    assert total["context"] == {"schemas": {"bash": 200}, "results": {"bash": 10_000}}
    assert [entry["part"] for entry in report["advice"]] == ["expired", "trimmed"]


@pytest.mark.parametrize("by", GROUPINGS)
def test_the_rows_add_up_to_the_total(by):
    report = build_cost_report(RECORDS, PRICE_BOOK, by)
    assert sum(row["usd"] for row in report["rows"]) == pytest.approx(6.63)
    assert sum(row["misses"]["trimmed"] for row in report["rows"]) == pytest.approx(0.6)


def test_a_renewal_takes_the_labels_of_its_conversation():
    rows = build_cost_report(RECORDS, PRICE_BOOK, "project")["rows"]
    assert [(row["key"], row["usd"]) for row in rows] == [("shop", 5.63), (None, 1)]


def test_records_before_the_range_only_explain_its_misses():
    total = build_cost_report(RECORDS, PRICE_BOOK, "day", make_timestamp(900), make_timestamp(910))["total"]
    assert (total["calls"], total["usd"], get_nonzero(total["misses"])) == (1, 2.4, {"expired": 2.2})


@pytest.mark.parametrize(
    ("usage", "fields", "expected"),
    [
        (make_usage(0, 100_000), {}, "expired"),
        (make_usage(0, 100_000), {"cacheTtl": 3600}, "unknown"),
        (make_usage(0, 100_000) | {"cacheWriteLong": 100_000}, {}, "unknown"),
    ],
)
def test_the_lifetime_is_that_of_the_earlier_call(usage, fields, expected):
    report = build_cost_report([make_call(0, usage, **fields), make_call(600, make_usage(0, 100_000))], PRICE_BOOK)
    assert get_nonzero(report["total"]["misses"]) == {expected: 2}


def test_the_lifetime_counts_from_the_start_of_a_call():
    records = [make_call(200, make_usage(0, 100_000), durationMs=200_000), make_call(400, make_usage(0, 100_000))]
    assert get_nonzero(build_cost_report(records, PRICE_BOOK)["total"]["misses"]) == {"expired": 2}


def test_unpriced_calls_and_calls_without_usage_are_never_shown_as_free():
    records = [
        make_call(0, make_usage(0, 100_000)),
        make_call(1, make_usage(0, 100_000), conversation="b", model="private-model"),
        make_call(2, None, conversation="c", model="silent-model", status=None, error="client-left"),
        make_call(3, make_usage(0, 0), conversation="c", model="silent-model"),
    ]
    report = build_cost_report(records, PRICE_BOOK, "model")
    assert (report["total"]["unpriced_calls"], report["total"]["calls_without_usage"]) == (1, 2)
    assert report["unpriced_models"] == ["private-model"]
    lines = list(format_cost_report(report))
    assert [("unpriced" in line, "no usage" in line, "$" in line) for line in lines[1:5]] == [
        (False, False, True),
        (True, False, False),
        (False, True, False),
        (True, True, True),
    ]
    assert [row["usd"] for row in read_csv(report)] == ["2.000000", "unpriced", "no usage"]


def read_csv(report):
    write_csv(report, output := io.StringIO())
    return list(csv.DictReader(io.StringIO(output.getvalue())))


def test_the_table_says_list_prices_and_ends_with_settings():
    text = "\n".join(format_cost_report(build_cost_report(RECORDS, PRICE_BOOK)))
    assert "list prices" in text
    assert "saved" not in text
    assert 'cache expired, $2.20 (33.2%): cache_renewal = "idle"' in text.rpartition("\n\n")[2]


@pytest.mark.parametrize(
    ("label", "expected"),
    [("=1+1", "'=1+1"), (" @a", "' @a"), ("007", "'007"), ("1e5", "'1e5"), ("1st", "1st"), ('a,"\nb', 'a,"\\nb')],
)
def test_labels_stay_text_in_csv(label, expected):
    report = build_cost_report([make_call(0, make_usage(0, 1), user=label)], PRICE_BOOK, "user")
    assert [row["user"] for row in read_csv(report)] == [expected]


def test_a_label_cannot_forge_a_line_or_a_terminal_code():
    report = build_cost_report([make_call(0, make_usage(0, 1), user="a\ntotal\x1b[2J\ud83d")], PRICE_BOOK, "user")
    assert all(line.isprintable() for line in format_cost_report(report))


def scan_lines(name, *lines):
    return scan_log(io.BytesIO("\n".join(lines).encode()), name)


def test_logs_are_merged_by_time_and_overlaps_count_once():
    lines, accumulator, warnings = list(map(json.dumps, RECORDS)), CostAccumulator(PRICE_BOOK, "day"), []
    add_logs(accumulator, [scan_lines("new", *lines[3:]), scan_lines("old", *lines[:5])], warnings.append)
    assert (accumulator.build_report(), warnings) == (build_cost_report(RECORDS, PRICE_BOOK), [])


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (make_call(0, {"input": "many"}), "usage"),
        (make_call(0, make_usage(0, 10**400)), "usage"),
        (make_call(0, make_usage(-5, 10)), "usage"),
        (make_call(0, None, user=["a"]), "user"),
        (make_call(0, None) | {"recordedAt": "2027-01-04"}, "recordedAt"),
        (make_call(0, None) | {"payload": None}, "payload"),
    ],
)
def test_an_invalid_record_in_a_log_is_named_and_skipped(record, field):
    accumulator, warnings = CostAccumulator(PRICE_BOOK), []
    add_logs(accumulator, [scan_lines("log", json.dumps(record), json.dumps(RECORDS[0]))], warnings.append)
    (warning,) = warnings
    assert warning.startswith("log, line 1: skipped")
    assert field in warning
    assert accumulator.build_report()["total"]["calls"] == 1


def test_a_range_of_the_store_reads_few_older_records_and_equals_the_log(tmp_path, store):
    day = 86_400
    records = [
        make_call(-day, make_usage(0, 100_000), conversation="resumed"),
        *(make_call(index - day, make_usage(0, 1000), conversation=f"old-{index}") for index in range(300)),
        make_call(0, make_usage(0, 110_000), conversation="resumed"),
        make_call(day, make_usage(0, 1000), conversation="later"),
    ]
    rows = [
        (position, position, record["event"], record["payload"]["conversation"], None, json.dumps(record))
        for position, record in enumerate(records, 1)
    ]
    since, until = make_timestamp(0), make_timestamp(1)

    settings = Settings(state_dir=tmp_path, store=store)
    with closing(open_store(settings, load_keys(settings)).connect()) as connection:
        with connection.open_transaction(write=True) as session:
            insert(session, "records", rows)
        with connection.open_transaction() as session:
            read_records = list(iter_cost_records(session, since, until))
            report = load_cost_report(session, PRICE_BOOK, "day", since, until)

    assert read_records == [records[0], records[-2]]
    assert report == build_cost_report(records, PRICE_BOOK, "day", since, until)
    assert report["total"]["misses"]["expired"] == 2


def run_cost(*arguments, stdin=""):
    return subprocess.run([*FOREGONE, "cost", *arguments], input=stdin, capture_output=True, text=True)


def test_the_released_store_and_log_are_priced(tmp_path):
    log = read_compressed("serve.jsonl.gz")
    calls = [record["payload"] for record in map(json.loads, log.splitlines()) if record["event"] == "call/completed"]
    config = tmp_path / "foregone.toml"
    config.write_text("".join(f'[prices."{name}"]\ninput = 1\noutput = 1\n' for name in {c["model"] for c in calls}))
    arguments = "--json", "--by", "conversation", "--config", config

    from_log = json.loads(run_cost("-", *arguments, stdin=log).stdout)
    from_store = json.loads(run_cost(*arguments, "--state-dir", extract_state(tmp_path)).stdout)

    tokens = sum(call["usage"]["input"] + call["usage"]["output"] for call in calls if call["usage"])
    assert (from_log["total"]["calls"], from_log["total"]["usd"]) == (len(calls), pytest.approx(tokens / 1e6))
    assert from_store["total"]["usd"] >= from_log["total"]["usd"] > 0
    assert not (tmp_path / "xdg-state").exists()


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["--csv", "--json"], 2, "--csv and --json"),
        (["--since", "1d", "--until", "2d"], 2, "--since 1d is not before --until 2d"),
        (["-"], 1, "no records were found"),
    ],
)
def test_bad_input_is_named(arguments, exit_code, message):
    result = run_cost(*arguments)
    assert (result.returncode, result.stdout) == (exit_code, "")
    assert message in result.stderr
