"""The price book, against the data that genai-prices bundles."""

import subprocess
import sys
from dataclasses import astuple
from datetime import UTC, datetime

import genai_prices
import pytest

from guards.cost.prices import UNPRICED_RATIOS, ModelPrices, Prices
from proxy.state.prices import PriceBook
from proxy.state.settings import Settings, load_settings
from proxy.system.errors import UsageError

BOOK = PriceBook(Settings())
DATE = datetime(2027, 1, 1, tzinfo=UTC)
OPUS = ModelPrices(input=4, cache_read=0.2, cache_write=5, cache_write_1h=8, output=20)


@pytest.mark.parametrize(
    ("model", "host"),
    [
        ("claude-opus-5-6", "api.anthropic.com"),
        ("Claude-Opus-5-6[1m]", "127.0.0.1"),
        ("anthropic/claude-opus-5-6", "gateway.example"),
        ("openai/claude-opus-5-6", ""),
        ("team/anthropic/claude-opus-5-6", ""),
        ("global.anthropic.claude-opus-5-6", ""),
        ("bedrock/global.anthropic.claude-opus-5-6", ""),
        ("vertex_ai/claude-opus-5-6@20261101", ""),
    ],
)
def test_the_names_of_one_model_resolve_to_its_prices(model, host):
    assert BOOK.find_prices(model, host, DATE) == OPUS


def test_the_host_or_the_id_selects_a_resellers_price():
    assert BOOK.find_prices("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "", DATE).input == 3.3
    assert BOOK.find_prices("claude-sonnet-4-5-20250929", "bedrock-runtime.us-east-1.amazonaws.com", DATE).input == 3.3
    assert BOOK.find_prices("claude-sonnet-4-5-20250929", "", DATE).input == 3


@pytest.mark.parametrize(
    "model", ["", "test-model", "claude-opus-99", "deepseek-r1:7b", "text-embedding-3-small", "\ud800", "/" * 1000]
)
def test_a_model_without_token_prices_is_unpriced(model):
    assert BOOK.find_prices(model) is None
    assert BOOK.get_ratios(model) == UNPRICED_RATIOS == Prices(cached=0.025, cache_write=1.25, output=5)


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "claude-haiku-5-5", "gpt-5.6-sol", "o3", "deepseek-v4-pro"])
@pytest.mark.parametrize("input_tokens", [200_000, 200_001, 400_000])
@pytest.mark.parametrize("at", [datetime(2025, 5, 1, 2, tzinfo=UTC), datetime(2026, 9, 1, 7, tzinfo=UTC), DATE])
def test_a_cost_equals_the_librarys_for_each_date_and_tier(model, input_tokens, at):
    usage = {"input": input_tokens, "cached": 90_000, "cacheWrite": 50_000, "cacheWriteLong": 20_000, "output": 700}
    library_usage = genai_prices.Usage(
        input_tokens=input_tokens,
        cache_read_tokens=90_000,
        cache_write_tokens=50_000,
        cache_write_1h_tokens=20_000,
        output_tokens=700,
    )
    expected = genai_prices.calc_price(library_usage, model, genai_request_timestamp=at).total_price

    assert BOOK.find_prices(model, "", at, input_tokens).compute_cost(usage).total == pytest.approx(float(expected))


def test_a_table_adds_or_overrides_a_model():
    tables = {
        "Local": {"input": 2, "output": 6},
        "free": {"input": 0, "output": 0},
        "claude-opus-5-6": {"input": 2, "output": 9},
    }
    book = PriceBook(Settings(prices=tables))

    assert astuple(book.find_prices("openai/local[1m]")) == (2, 2, 2, 2, 6)
    assert astuple(book.find_prices("claude-opus-5-6-20261101")) == (2, 0.1, 2.5, 4, 9)
    assert astuple(book.find_prices("free")) == (0, 0, 0, 0, 0)
    assert book.find_ratios("free") == UNPRICED_RATIOS


async def test_a_ratio_setting_changes_decisions_but_not_dollars():
    book = PriceBook(Settings(price_cached=0))
    await book.load()

    assert book.get_ratios("claude-opus-5-6") == Prices(cached=0, cache_write=1.25, output=5)
    assert book.find_prices("claude-opus-5-6", at=DATE) == OPUS


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        ("[prices.m]\ninput = 1", "prices.m.output: Field required"),
        ("[prices.m]\ninput = -1\noutput = 1", "prices.m.input"),
        ("[prices.m]\ninput = nan\noutput = 1", "prices.m.input"),
        ("[prices.m]\ninput = true\noutput = 1", "prices.m.input"),
        ("[prices.m]\ninput = '$3'\noutput = 1", "prices.m.input"),
        ("[prices.m]\ninput = 1\noutput = 1\ncached = 1", "prices.m.cached: unknown key"),
        ("[prices.gpt-5.6]\ninput = 1\noutput = 1", "prices.gpt-5.6: unknown key"),
        ("[prices]\nm = 3", "prices.m"),
        ("cache_ttl = true", "cache_ttl"),
        ("cache_renewal = 'always'", "cache_renewal"),
    ],
)
def test_an_invalid_table_is_a_usage_error_that_names_the_key(tmp_path, toml, expected):
    (config := tmp_path / "foregone.toml").write_text(toml)

    with pytest.raises(UsageError, match=expected):
        load_settings(config)


def test_the_catalog_is_not_imported_at_start_up():
    code = "import sys, proxy.cli, proxy.server.serve; sys.exit('genai_prices' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_another_vendors_model_name_is_unpriced_at_a_vendor_that_maps_it():
    assert BOOK.find_prices("claude-sonnet-4-5", "api.deepseek.com") is None
    assert BOOK.find_prices("claude-sonnet-4-5", "gateway.example") is not None
    assert BOOK.find_prices("gpt-5", "team.openai.azure.com") is not None
