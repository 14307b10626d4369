import random

import pytest

from guards.cost.misses import BilledCall, CacheHistory, CacheMiss, MissCause


def make_usage(cached, written, uncached=0):
    return {"input": cached + written + uncached, "cached": cached, "cacheWrite": written, "output": 100}


def make_call(seconds, cached, written, uncached=0, turn=None, parent=None, model="m", tools="t", system="s"):
    usage = make_usage(cached, written, uncached)
    return BilledCall(seconds, model, usage, 300, False, tools, system, turn, parent)


def list_misses(*calls):
    history = CacheHistory()
    return [history.add_call(call) for call in calls]


FIRST = make_call(0, 0, 20_000, turn="a")


@pytest.mark.parametrize(
    ("seconds", "cached", "changes", "cause"),
    [
        (301, 0, {}, MissCause.EXPIRED),
        (301, 5000, {}, MissCause.EXPIRED),
        (301, 0, {"tools": "other"}, MissCause.TOOLS_CHANGED),
        (10, 3000, {"system": "other"}, MissCause.SYSTEM_CHANGED),
        (10, 0, {"model": "other", "tools": "other"}, MissCause.MODEL_CHANGED),
        (10, 5000, {}, MissCause.HISTORY_CHANGED),
        (10, 0, {}, MissCause.UNKNOWN),
        (10, 5000, {"tools": None, "system": None}, MissCause.UNKNOWN),
    ],
)
def test_a_miss_has_its_cause_and_excludes_new_tokens(seconds, cached, changes, cause):
    second = make_call(seconds, cached, 23_000 - cached, parent="a", **changes)
    assert list_misses(FIRST, second) == [None, CacheMiss(cause, 20_000 - cached)]


def test_a_hit_after_the_lifetime_or_a_change_is_no_miss():
    assert list_misses(FIRST, make_call(900, 20_000, 3000, parent="a", tools="other")) == [None, None]


def test_a_miss_is_at_most_the_shorter_history():
    assert list_misses(FIRST, make_call(10, 0, 8000, parent="a"))[1] == CacheMiss(MissCause.HISTORY_CHANGED, 8000)


@pytest.mark.parametrize("parent", ["a", None], ids=["with digests", "released"])
def test_a_side_request_causes_no_miss_and_extends_the_lifetime(parent):
    side = make_call(200, 20_000, 2000, turn="side", parent=parent)
    assert list_misses(FIRST, side, make_call(400, 20_000, 5000, parent=parent)) == [None] * 3


def test_a_side_request_with_other_tools_does_not_change_the_cause_of_a_later_miss():
    side = make_call(200, 0, 0, 21_000, turn="side", parent="a", tools="none")
    misses = list_misses(FIRST, side, make_call(400, 0, 25_000, parent="a"))
    assert misses[1:] == [CacheMiss(MissCause.TOOLS_CHANGED, 20_000), CacheMiss(MissCause.EXPIRED, 20_000)]


def test_a_read_that_stays_at_an_old_entry_is_a_miss():
    calls = make_call(10, 20_000, 3000, turn="b", parent="a"), make_call(20, 20_000, 6000, parent="b")
    assert list_misses(FIRST, *calls)[2] == CacheMiss(MissCause.HISTORY_CHANGED, 3000)


@pytest.mark.parametrize(("seconds", "cause"), [(500, MissCause.UNKNOWN), (600, MissCause.EXPIRED)])
def test_a_renewal_restarts_the_lifetime(seconds, cause):
    history = CacheHistory()
    history.add_call(FIRST)
    history.add_renewal("m", make_usage(20_000, 0), 270)
    assert history.add_call(make_call(seconds, 0, 21_000, parent="a")).cause == cause


def test_an_implicit_cache_misses_only_once_it_has_been_seen():
    calls = [make_call(0, 0, 0, 10_000), make_call(1, 0, 0, 12_000), make_call(2, 11_904, 0, 2096)]
    assert list_misses(*calls, make_call(900, 0, 0, 15_000)) == [None] * 3 + [CacheMiss(MissCause.EXPIRED, 14_000)]


def test_input_below_the_minimum_cache_size_is_no_miss():
    assert list_misses(make_call(0, 0, 0, 900), make_call(1, 0, 3000)) == [None, None]


def test_input_after_the_last_breakpoint_is_no_miss():
    assert list_misses(make_call(0, 0, 5000, 9000), make_call(1, 5000, 0, 12_000)) == [None, None]


def test_the_summed_usage_of_several_iterations_is_not_the_entry_size():
    usage = make_usage(40_000, 22_000) | {"context": 22_100}
    iterated = BilledCall(0, "m", usage, 300, turn_digest="a")
    assert list_misses(iterated, make_call(10, 22_000, 30_000, parent="a")) == [None, None]


@pytest.mark.parametrize("seed", range(10))
def test_random_forks_and_rewinds_miss_exactly_where_the_cache_was_lost(seed):
    generator, history, sizes = random.Random(seed), CacheHistory(), {"a": 20_000}
    history.add_call(FIRST)
    for index in range(200):
        parent = generator.choice(list(sizes)[-40:])
        sizes[str(index)] = size = sizes[parent] + generator.randrange(1, 4000)
        is_lost = generator.random() < 0.2
        cached = 0 if is_lost else sizes[parent]
        miss = history.add_call(make_call(index, cached, size - cached, turn=str(index), parent=parent))
        assert (miss and miss.tokens) == (sizes[parent] if is_lost else None)
