import pytest

from ledger.queries import status
from ledger.queries.conversations import find_conversation, get_conversation_details, list_conversations
from ledger.queries.plans import get_record_details
from ledger.queries.records import AmbiguousId, find_record, list_records_after
from proxy.state.stores import open_ledger, read_store
from tests.support.ledgers import LedgerBuilder, build_call_completed, write_conversations


def test_totals_and_pagination(settings):
    write_conversations(settings, "conv-1", "conv-2", "conv-3")
    with read_store(settings) as (session, _):
        counters = status.get_counters(session)
        assert [counters[name] for name in ("conversations", "calls", "substitutions", "cached_tokens")] == [
            3,
            6,
            6,
            4800,
        ]
        (route,) = status.list_routes(session)
        assert [(item["name"], item["count"]) for item in route["modes"] + route["deferrals"]] == [
            ("planning", 6),
            ("guard-failed", 3),
        ]
        newest = list_conversations(session, limit=2, harness="pi", model="scripted")
        assert [item["id"] for item in newest + list_conversations(session, newest[-1]["position"])] == [
            "conv-3",
            "conv-2",
            "conv-1",
        ]
        expected = {"mode": "planning", "added_bytes": 2800, "plan_bytes": 200, "guards_passed": 2, "guards_failed": 1}
        assert expected.items() <= newest[0].items()
        records = list_records_after(session, 0, 3, events=["step/deferred", "plan/stored"])
        assert [stored.position for stored in records] == [3, 8, 11]
        with pytest.raises(AmbiguousId):
            find_conversation(session, "conv-")
        assert find_conversation(session, "con\0\ud800") is find_record(session, "led-%") is None


def test_conversation_details_include_plans_and_evidence(settings):
    write_conversations(settings, "conv-1")
    with read_store(settings) as (session, keys):
        page = get_conversation_details(session, keys, "conv", limit=5)
        rest = get_conversation_details(session, keys, "conv", after=page["next"], limit=3)
        assert (len(page["records"]), len(rest["records"]), rest["next"]) == (5, 3, None)
        steps = page["plans"][0]["steps"]
        assert [step["state"] for step in steps] == ["certified", "certified", "deferred"]
        assert (steps[1]["arguments"], steps[1]["guard"]) == ({"command": "pytest -q"}, {"stdout_contains": "built ok"})
        assert steps[1]["result"]["evidence"]["receipt"]["exit_code"] == 1
        for length in (12, 20, 68):
            assert get_record_details(session, keys, steps[1]["certificate"]["id"][:length])["step"] == steps[1]


async def test_a_step_awaits_its_result_and_one_that_was_not_served_does_not_count(settings):
    async with open_ledger(settings, echo=False) as ledger:
        builder = LedgerBuilder(ledger.keys)
        await ledger.commit(*builder.build_stored(), *builder.build_substituted(1))
        assert [item["step"] for item in (await ledger.read(status.get_awaiting_steps))["newest"]] == [1]
        await ledger.commit(
            *builder.build_uncertified(1), build_call_completed(), build_call_completed(model="summariser")
        )
        assert await ledger.read(status.get_awaiting_steps) == {"count": 0, "newest": []}
        (totals,) = await ledger.read(list_conversations)
        assert (totals["substitutions"], totals["model"], totals["provider"]) == (0, "scripted", "127.0.0.1")
