"""The state of cycles and probes, so that they can resume, and each task's part and use count."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from guards import exact_json
from ledger.maintenance.revisions import Scope
from ledger.records import format_timestamp
from ledger.storage.store import Session, execute_in, insert
from ledger.storage.transaction import Transaction
from proxy.improve.rules.trials import AttemptMetrics, TaskPart

CycleKind = Literal["improve", "probe"]
CycleState = Literal["open", "held", "closed"]
"""`held` is a cycle that would have applied its edit but for `observe_only`."""


class CycleUsage(msgspec.Struct):
    attempts: int = 0
    tokens: int = 0
    price: float = 0


class AgentRoute(msgspec.Struct, frozen=True):
    """The harness, model, dialect and revision observed in an agent's calls."""

    harness: str
    model: str
    dialect: str
    revision: str | None


class FinishedAttempt(msgspec.Struct, frozen=True):
    metrics: AttemptMetrics
    route: AgentRoute | None
    """None if no call of the attempt was in planning mode."""
    output: str | None = None
    """The digest of a training attempt's output."""


class Cycle(msgspec.Struct, rename="camel"):
    """Free text is stored as content under the cycle's id, and is pruned like a conversation's content."""

    kind: CycleKind
    setup: str
    trigger: str
    project: str
    id: str = msgspec.field(default_factory=lambda: "cycle-" + secrets.token_hex(8))
    started_at: str = msgspec.field(default_factory=lambda: format_timestamp(datetime.now(UTC)))
    state: CycleState = "open"
    spent: CycleUsage = msgspec.field(default_factory=CycleUsage)
    route: AgentRoute | None = None
    parent: str | None = None
    proposal: str | None = None
    """The digest of its candidates."""
    test_tasks: list[str] = []
    earlier_uses: int | None = None
    """None until the test tasks have been counted as used."""
    probe_record: str | None = None
    ending: dict[str, Any] | None = None
    """The last record's id, event and payload, without any trials."""

    @property
    def scope(self) -> Scope:
        assert self.route is not None
        return Scope(self.project, self.route.harness, self.route.model)


def save_cycle(transaction: Transaction, cycle: Cycle) -> None:
    if cycle.state != "open":
        cycle = msgspec.structs.replace(cycle, test_tasks=[])
        transaction.execute("DELETE FROM cycle_attempts WHERE cycle = ?", [cycle.id])
    [(position,)] = transaction.execute("SELECT coalesce(max(position), 0) + 1 FROM cycles")
    row = position, cycle.id, cycle.kind, cycle.setup, cycle.state, _serialize(cycle.spent), _serialize(cycle)
    assignments = "state = excluded.state, spent = excluded.spent, facts = excluded.facts"
    insert(transaction, "cycles", [row], f"ON CONFLICT (id) DO UPDATE SET {assignments}")


def save_spent(transaction: Transaction, cycle: Cycle) -> None:
    transaction.execute("UPDATE cycles SET spent = ? WHERE id = ?", [_serialize(cycle.spent), cycle.id])


def save_attempt(transaction: Transaction, cycle: Cycle, name: str, finished: FinishedAttempt) -> None:
    insert(transaction, "cycle_attempts", [(cycle.id, name, _serialize(finished))], "ON CONFLICT DO NOTHING")


def load_finished_attempts(session: Session, cycle: Cycle) -> dict[str, FinishedAttempt]:
    rows = session.execute("SELECT name, facts FROM cycle_attempts WHERE cycle = ?", [cycle.id])
    return {name: msgspec.convert(exact_json.loads(serialized), FinishedAttempt) for name, serialized in rows}


def find_newest_cycle(session: Session, column: Literal["setup", "kind", "id"], value: str) -> Cycle | None:
    query = f"SELECT facts, spent FROM cycles WHERE {column} = ? ORDER BY position DESC LIMIT 1"
    for serialized, spent in session.execute(query, [value]):
        return msgspec.convert(exact_json.loads(serialized) | {"spent": exact_json.loads(spent)}, Cycle)
    return None


def load_known_tasks(session: Session, digests: Sequence[str]) -> tuple[dict[str, TaskPart], dict[str, int]]:
    """Return the stored part and the use count of each known task."""
    rows = execute_in(session, "SELECT digest, part, uses FROM tasks WHERE digest IN", digests)
    return {digest: part for digest, part, _ in rows}, {digest: uses for digest, _, uses in rows}


def save_parts(transaction: Transaction, parts: Mapping[str, TaskPart]) -> None:
    insert(transaction, "tasks", [(digest, part, 0) for digest, part in parts.items()], "ON CONFLICT DO NOTHING")


def use_test_tasks(transaction: Transaction, cycle: Cycle) -> None:
    """Call before the first test attempt, so that aborting an unpromising cycle still counts as a use."""
    cycle.earlier_uses = max(load_known_tasks(transaction, cycle.test_tasks)[1].values())
    execute_in(transaction, "UPDATE tasks SET uses = uses + 1 WHERE digest IN", cycle.test_tasks)
    save_cycle(transaction, cycle)


def _serialize(value: msgspec.Struct) -> str:
    """The stored format is that of `json.dumps`, which escapes lone surrogates in model names."""
    return json.dumps(msgspec.to_builtins(value))
