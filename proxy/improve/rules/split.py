"""Assign tasks, identified by digest, to the training, validation and test parts."""

from collections import Counter
from collections.abc import Iterable, Mapping

from proxy.improve.rules.gate import MAX_USES, compute_level
from proxy.improve.rules.statistics import compute_min_pairs
from proxy.improve.rules.trials import TaskPart

_SHARES: dict[TaskPart, int] = {"test": 3, "validation": 1, "training": 1}


def split_tasks(tasks: Iterable[str], earlier: Mapping[str, TaskPart]) -> dict[str, TaskPart]:
    """Keep the `earlier` assignments, so that a task shown to a proposer never becomes a test task.

    New tasks are assigned in digest order, each to the part that is furthest below its share.
    """
    digests = sorted(tasks)
    parts = {task: earlier[task] for task in digests if task in earlier}
    sizes = Counter(parts.values())
    for task in (task for task in digests if task not in earlier):
        parts[task] = min(_SHARES, key=lambda part: sizes[part] / _SHARES[part])
        sizes[parts[task]] += 1
    return parts


def compute_min_tasks(margin: float) -> int:
    """Return the minimum number of new tasks whose test part is large enough for `margin`."""
    pairs = compute_min_pairs(margin, compute_level(0))
    return next(size for size in range(max(pairs, 3), 2 * pairs + 3) if _count_test_tasks(size) >= pairs)


def _count_test_tasks(size: int) -> int:
    return Counter(split_tasks(map(str, range(size)), {}).values())["test"]


def select_test_tasks(uses: Mapping[str, int], margin: float) -> list[str]:
    """Return the test tasks for a decision, or an empty list if there are too few.

    The highest use count sets the level for all tasks, so reused tasks are omitted if that gives a stronger test.
    """
    best: list[str] = []
    best_strength = 0.0
    for max_uses in sorted({count for count in uses.values() if count < MAX_USES}):
        tasks = [task for task, count in uses.items() if count <= max_uses]
        strength = len(tasks) / compute_min_pairs(margin, compute_level(max_uses))
        if strength >= 1 and strength > best_strength:
            best, best_strength = tasks, strength
    return best
