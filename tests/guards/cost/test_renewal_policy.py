"""The schedule and the limits of cache renewal."""

from dataclasses import replace
from math import inf

import pytest

from guards.cost.prices import Prices
from guards.cost.renewal import CacheEntry, RenewalBalance, RenewalPolicy, is_cache_fresh

PRICES = Prices(0.1, 1.25, 5)
ENTRY = CacheEntry(tokens=100_000, used_at=0, waiting_since=20, awaits_tool=True)
ANSWERED = replace(ENTRY, awaits_tool=False)


def list_due_times(mode, entry, next_request_at=inf, prices=PRICES):
    return [renewal.due_at for renewal in RenewalPolicy(mode, prices).iter_renewals(entry, next_request_at)]


def test_lifetime_counts_from_the_start_of_the_request():
    assert list_due_times("tools", ENTRY, 660) == [270, 540]


@pytest.mark.parametrize(
    ("mode", "entry", "expected_count"),
    [
        ("tools", ENTRY, 6),
        ("idle", ENTRY, 6),
        ("off", ENTRY, 0),
        ("tools", ANSWERED, 0),
        ("idle", ANSWERED, 3),
        ("idle", replace(ANSWERED, tokens=50_000), 0),
        ("tools", replace(ENTRY, tokens=0), 0),
        ("tools", replace(ENTRY, waiting_since=301), 0),
        ("tools", replace(ENTRY, uncached_tokens=40_000), 2),
    ],
)
def test_renewal_count_without_a_next_request(mode, entry, expected_count):
    assert len(list_due_times(mode, entry)) == expected_count


def test_renewals_never_cost_more_than_the_miss():
    assert len(list_due_times("tools", ENTRY, prices=Prices(0.3, 1.25, 5))) == 3


def test_step_is_followed_by_a_renewal_whatever_was_spent():
    policy, exhausted = RenewalPolicy("tools", PRICES), replace(ENTRY, renewal_count=11)
    assert policy.schedule_renewal(exhausted) is None
    assert policy.schedule_renewal(exhausted.with_step(110)) == (270, "step")


@pytest.mark.parametrize(("ttl", "margin"), [(4, 1), (300, 30), (3600, 360)])
def test_cache_is_fresh_within_the_margin(ttl, margin):
    assert is_cache_fresh(0, ttl, margin)
    assert not is_cache_fresh(0, ttl, margin + 0.1)


def test_balance_stops_after_five_losses_and_recovers():
    balance = RenewalBalance()
    for _ in range(5):
        assert balance.is_paying(0)
        balance.add_outcome(-10, 0)
    assert not balance.is_paying(0)
    assert balance.is_paying(7 * 3600)
    balance.add_outcome(50, 0)
    assert balance.is_paying(0)
