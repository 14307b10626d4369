"""The scenarios of bench/faults, at small sizes. Each scenario also asserts its own invariants."""

from bench.faults import environment, load, peers, store


async def test_concurrent_conversations_all_finish(deployment):
    assert (await load.run_concurrent_conversations(deployment, count=50))["conversations"] == 50


async def test_sigkill_loses_no_record_of_a_served_step_and_serves_none_twice(deployment):
    assert (await load.run_random_kills(deployment, count=6))["served"] > 0


async def test_a_locked_store_loses_no_record(deployment):
    figures = await store.run_locked_store(deployment, store_timeout=0.3)
    assert figures["records"] == figures["printed"]


async def test_a_corrupt_store_stops_no_agent(deployment):
    assert (await store.run_corrupt_store(deployment))["problems"]


async def test_unread_output_blocks_neither_steps_nor_shutdown(deployment):
    assert (await environment.run_unread_output(deployment, conversations=40))["served"] >= 80


async def test_replies_that_clients_do_not_read_are_not_buffered(deployment):
    figures = await peers.run_slow_clients(deployment, clients=4, seconds=2)
    assert figures["mib_during"] - figures["mib_before"] < figures["unread_mib"] / 3


async def test_a_stalled_or_resetting_provider_gives_clear_errors(deployment):
    assert (await peers.run_failing_provider(deployment, each=20))["recorded"].total() == 80
