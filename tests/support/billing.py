"""A strict provider that bills by the published prompt cache rules, reports that usage, and keeps the bill.

Messages requests follow Anthropic's rules; Chat and Responses requests follow OpenAI's. A token is 4 bytes.
"""

import time
from dataclasses import dataclass, field

from proxy.demo.scripted import ScriptedTurn
from proxy.demo.scripted.conversation import ReceivedRequest, Usage
from proxy.demo.scripted.model import BYTES_PER_TOKEN
from tests.support.billing_rules import (
    find_anthropic_errors,
    parse_anthropic_prompt,
    parse_openai_prompt,
)
from tests.support.provider import STRICT, StrictProvider


@dataclass(frozen=True)
class Rates:
    """Dollars per million tokens."""

    input: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    """The rate for the extended lifetime, which is 12 hours at OpenAI."""
    output: float

    def compute_usd(self, usage):
        return (
            self.input * (usage.input - usage.cached - usage.cache_write)
            + self.cache_read * usage.cached
            + self.cache_write * (usage.cache_write - usage.cache_write_extended)
            + self.cache_write_1h * usage.cache_write_extended
            + self.output * usage.output
        ) / 1e6


@dataclass(frozen=True)
class CachePolicy:
    rates: Rates
    ttl: float
    extended_ttl: float
    min_tokens: int


ANTHROPIC = CachePolicy(Rates(4, 0.2, 5, 8, 20), ttl=300, extended_ttl=3600, min_tokens=512)
OPENAI = CachePolicy(Rates(4, 0.4, 5, 10, 20), ttl=1800, extended_ttl=12 * 3600, min_tokens=1024)


@dataclass(frozen=True)
class Charge:
    request: ReceivedRequest = field(repr=False)
    started_at: float
    usage: Usage
    usd: float

    @property
    def is_renewal(self):
        return _get_renewal_output_limit(self.request) is not None


@dataclass
class _CacheEntry:
    ttl: float
    used_at: float


class BillingProvider(StrictProvider):
    """`cache_ttl` (seconds) and `rates` override those of `ANTHROPIC` and `OPENAI`. `clock` returns seconds.

    `rates` is one `Rates` for all models, or a dict of them by model name.
    """

    def __init__(self, script, port=0, rules=STRICT, *, cache_ttl=None, rates=None, clock=time.monotonic):
        super().__init__(script, port, rules)
        self.charges = []
        """One `Charge` for each request that was answered."""
        self._cache_ttl, self._rates, self._clock = cache_ttl, rates, clock
        self._entries = {}

    @property
    def total_usd(self):
        return sum(charge.usd for charge in self.charges)

    def _find_errors(self, request):
        yield from super()._find_errors(request)
        if request.dialect == "messages":
            yield from find_anthropic_errors(request.body)

    def _select_turn(self, request):
        """A renewal does not advance the script."""
        if (limit := _get_renewal_output_limit(request)) is None:
            return super()._select_turn(request)
        stop_reason = "max_tokens" if request.dialect == "messages" else None
        return ScriptedTurn("." * BYTES_PER_TOKEN * limit, stop_reason=stop_reason)

    def _measure_usage(self, request, scripted):
        now, is_anthropic = self._clock(), request.dialect == "messages"
        policy = ANTHROPIC if is_anthropic else OPENAI
        prompt = (parse_anthropic_prompt if is_anthropic else parse_openai_prompt)(request.body)
        self._entries = {digest: entry for digest, entry in self._entries.items() if now < entry.used_at + entry.ttl}
        read_end = self._read_cache(prompt, now)
        breakpoints = [point for point in prompt.breakpoints if point.prefix.token_count >= policy.min_tokens]
        for point in breakpoints:
            ttl = policy.extended_ttl if point.is_extended else self._cache_ttl or policy.ttl
            self._entries.setdefault(point.prefix.digest, _CacheEntry(ttl, now)).used_at = now
        write_end = max([read_end, *(point.prefix.token_count for point in breakpoints)])
        extended_end = max([read_end, *(point.prefix.token_count for point in breakpoints if point.is_extended)])
        usage = Usage(
            input=prompt.token_count,
            cached=read_end,
            output=_count_output_tokens(scripted),
            cache_write=write_end - read_end,
            cache_write_extended=extended_end - read_end,
        )
        rates = self._rates[request.body["model"]] if isinstance(self._rates, dict) else self._rates or policy.rates
        self.charges.append(Charge(request, now, usage, rates.compute_usd(usage)))
        return usage

    def _read_cache(self, prompt, now):
        """Return the token count of the longest cached prefix, and restart the lifetime of its entry."""
        hits = [prefix for prefix in prompt.server_tool_results if prefix.digest in self._entries]
        if not hits:
            return 0
        longest = max(hits, key=lambda prefix: prefix.token_count)
        self._entries[longest.digest].used_at = now
        return longest.token_count


def _get_renewal_output_limit(request):
    """Return the output limit (0 or 1 tokens) of a request that only renews the cache, or None for any other."""
    if (request.body.get("prompt_cache_options") or {}).get("prewarm"):
        return 0
    return limit if (limit := request.body.get("max_tokens")) in (0, 1) else None


def _count_output_tokens(scripted):
    text = "".join([scripted.thinking or "", scripted.text, *(call.tool + call.text for call in scripted.calls)])
    return len(text.encode(errors="surrogatepass")) // BYTES_PER_TOKEN
