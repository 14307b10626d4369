"""The pass rate of the compose gate, in a seeded simulation: `python bench/gate.py`.

Each cycle has two candidates with the same true effect. The real gate selects one in validation and tests it. Token
counts are log-normal. `agreement` is the share of tasks on which both arms use the same random draw for success.
"""

import argparse
import math
import random
from collections import Counter
from dataclasses import dataclass

from proxy.improve.rules.gate import Gate, GateParameters, compute_level
from proxy.improve.rules.split import compute_min_tasks, split_tasks
from proxy.improve.rules.statistics import compute_min_pairs
from proxy.improve.rules.trials import AttemptMetrics, Trial

SUCCESS = 0.8
LOG_TOKEN_SD = 0.5
TOKENS = 50_000


@dataclass(frozen=True)
class Effect:
    success: float = 0
    cost: float = 0
    agreement: float = 0


def simulate_attempt(rng, draw, success, cost):
    tokens = round(rng.lognormvariate(math.log(TOKENS * (1 + cost)), LOG_TOKEN_SD))
    return AttemptMetrics(draw < success, 0, 1, tokens, "measured", 0, 0, tokens)


def simulate_trials(rng, effect, candidates, part, tasks):
    for task in range(tasks):
        draw = rng.random()
        control = simulate_attempt(rng, draw, SUCCESS, 0)
        for name in candidates:
            candidate_draw = draw if rng.random() < effect.agreement else rng.random()
            metrics = simulate_attempt(rng, candidate_draw, SUCCESS + effect.success, effect.cost)
            yield Trial(name, "invariant", "memory", "add", name, True, part, f"{part}-{task}", metrics, control)


def simulate_outcomes(effect, tasks=100, cycles=2000, margin=0.1, seed=1):
    rng, parameters = random.Random(seed), GateParameters(margin, observe_only=False)
    sizes = Counter(split_tasks(map(str, range(tasks)), {}).values())
    counts = Counter()
    for _ in range(cycles):
        trials = list(simulate_trials(rng, effect, ["a", "b"], "validation", sizes["validation"]))
        if picked := Gate(trials, parameters).picked:
            trials += simulate_trials(rng, effect, [picked], "test", sizes["test"])
        counts[Gate(trials, parameters).outcome] += 1
    return {outcome: counts[outcome] / cycles for outcome in ("apply", "regression", "low-evidence")}


def find_tasks_for_power(effect, margin, cycles, power=0.8):
    """Find the number of tasks that reaches `power`, by bisection to the nearest 10."""
    low, high = compute_min_tasks(margin) // 10, math.ceil(0.6 / margin**2)
    while high - low > 1:
        middle = (low + high) // 2
        passes = simulate_outcomes(effect, middle * 10, cycles, margin)["apply"] >= power
        low, high = (low, middle) if passes else (middle, high)
    return high * 10


EFFECTS = {
    "no-op": Effect(),
    "no-op, 90% agreement": Effect(agreement=0.9),
    "30% cheaper, loses 10 points": Effect(-0.1, -0.3),
    "30% cheaper, loses 10 points, 100% agreement": Effect(-0.1, -0.3, 1),
    "30% cheaper, loses 11 points": Effect(-0.11, -0.3),
    "30% cheaper, loses 15 points": Effect(-0.15, -0.3),
    "30% cheaper, loses 40 points": Effect(-0.4, -0.3),
    "30% cheaper, harmless": Effect(cost=-0.3),
    "30% cheaper, harmless, 90% agreement": Effect(cost=-0.3, agreement=0.9),
    "gains 15 points": Effect(0.15),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=2000)
    cycles = parser.parse_args().cycles
    print(f"{cycles:,} cycles, 100 tasks, margin 0.1, {SUCCESS:.0%} success, log-token SD {LOG_TOKEN_SD}")
    for name, effect in EFFECTS.items():
        print(
            f"  {name:46}",
            *(f"{key} {rate:6.2%} " for key, rate in simulate_outcomes(effect, cycles=cycles).items()),
            flush=True,
        )
    print("Tasks for a margin: the minimum, and the number with which a harmless 30% saving passes 80% of the time")
    for margin in (0.2, 0.15, 0.1, 0.05):
        pairs = [compute_min_pairs(margin, compute_level(uses)) for uses in range(3)]
        power = [find_tasks_for_power(Effect(0, -0.3, agreement), margin, cycles) for agreement in (0.9, 0)]
        print(
            f"  margin {margin}: {compute_min_tasks(margin)} tasks",
            f"(test tasks at their 1st, 2nd and 3rd use: {pairs});",
            f"{power[0]} at 90% agreement; {power[1]} if independent",
            flush=True,
        )


if __name__ == "__main__":
    main()
