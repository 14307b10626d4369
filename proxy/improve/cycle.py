"""One improvement cycle: split the tasks, then Propose, Probe, Compose."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import urlsplit

import msgspec

from guards.plans.revision import Revision
from ledger.changes import Event
from ledger.keys import Keys
from ledger.maintenance import revisions
from ledger.queries.records import find_record
from ledger.storage import tables
from ledger.storage.store import Session
from ledger.storage.transaction import Transaction
from ledger.writer.ledger import Ledger
from proxy.attempts.attempt import open_attempt_runner
from proxy.improve.compose import compose_decision
from proxy.improve.library import read_experience_files
from proxy.improve.measuring import ExperimentArm
from proxy.improve.prober import (
    STORE_TIMEOUT_SECONDS,
    TRAINING,
    Prober,
    ProgressCallback,
    compute_setup_digest,
    hold_lock,
)
from proxy.improve.proposer import MAX_PROPOSAL_ATTEMPTS, MAX_TRAINING_TASKS, Proposer, Training
from proxy.improve.rules.candidates import NOT_APPLICABLE, Candidate, InvalidProposal, apply_edit, parse_candidates
from proxy.improve.rules.experience import Experience, select_offered
from proxy.improve.rules.gate import Gate, GateParameters, compute_level
from proxy.improve.rules.split import compute_min_tasks, select_test_tasks, split_tasks
from proxy.improve.rules.statistics import compute_min_pairs
from proxy.improve.rules.trials import TaskPart, Trial
from proxy.improve.spec import ImproveSpec
from proxy.improve.store import cycles, experience
from proxy.improve.store.cycles import Cycle
from proxy.improve.tasks import Task, read_tasks
from proxy.state.settings import Settings
from proxy.system.errors import UsageError


@dataclass(frozen=True)
class TaskSet:
    by_digest: dict[str, Task]
    parts: dict[str, TaskPart]
    uses: dict[str, int]

    def get_tasks(self, part: TaskPart) -> list[Task]:
        return [self.by_digest[digest] for digest in sorted(self.parts) if self.parts[digest] == part]

    def select_test_tasks(self, margin: float) -> list[str]:
        """Return the digests of the test tasks. Raises UsageError if there are too few for `margin`."""
        uses = {digest: self.uses.get(digest, 0) for digest, part in sorted(self.parts.items()) if part == "test"}
        selected = select_test_tasks(uses, margin)
        if selected and self.get_tasks("training") and self.get_tasks("validation"):
            return selected
        if max_uses := max(uses.values(), default=0):
            raise UsageError(
                f"too few unused test tasks for margin={margin:g}: earlier cycles used these {len(uses)} up to"
                f" {max_uses} times, so another decision requires {compute_min_pairs(margin, compute_level(max_uses))}."
                f" Add tasks ({compute_min_tasks(margin)} new ones always suffice), or increase margin"
            )
        raise UsageError(
            f"too few tasks: margin={margin:g} requires {compute_min_tasks(margin)}, of which"
            f" {compute_min_pairs(margin, compute_level(0))} are test tasks, but the task file has {len(self.parts)}."
            " Add tasks, or increase margin"
        )


def load_task_set(session: Session, keys: Keys, tasks: Sequence[Task]) -> TaskSet:
    by_digest = {task.compute_digest(keys): task for task in tasks}
    parts, uses = cycles.load_known_tasks(session, list(by_digest))
    return TaskSet(by_digest, split_tasks(by_digest, parts), uses)


def can_resume(session: Session, keys: Keys, cycle: Cycle, observe_only: bool) -> bool:
    """An open or held cycle can continue while its parent is active and its candidates are not pruned."""
    if cycle.state == "closed" or (cycle.state == "held" and observe_only):
        return False
    if cycle.route and revisions.get_active_revision(session, keys, cycle.scope).id != cycle.parent:
        return False
    return cycle.proposal is None or bool(tables.load_contents(session, keys, [cycle.proposal]))


async def run_cycle(
    settings: Settings,
    ledger: Ledger,
    spec: ImproveSpec,
    report_progress: ProgressCallback,
    supplied: str | None = None,
    trigger: str = "command",
) -> Cycle:
    """Run or resume a cycle. `supplied` is the operator's candidate as JSON, which replaces the proposer's."""
    settings, keys = spec.resolve_settings(settings), ledger.keys
    read = partial(ledger.read, timeout=STORE_TIMEOUT_SECONDS)
    task_list = await asyncio.to_thread(read_tasks, spec.tasks, [spec], settings)
    imported = await asyncio.to_thread(read_experience_files, spec.experience_files)
    if skipped := imported.messages:
        report_progress(
            f"experience_files: {len(skipped):,} skipped, which `foregone experience FILE` lists. First: {skipped[0]}"
        )
    priors = imported.experiences
    setup = compute_setup_digest(ledger, settings, spec, task_list, supplied)
    with hold_lock(settings, "improve"):
        cycle = await read(lambda session: cycles.find_newest_cycle(session, "setup", setup))
        tasks = await read(lambda session: load_task_set(session, keys, task_list))
        if cycle is None or not await read(partial(can_resume, keys=keys, cycle=cycle, observe_only=spec.observe_only)):
            test_tasks = await asyncio.to_thread(tasks.select_test_tasks, spec.margin)
            cycle = Cycle("improve", setup, trigger, settings.project_label, test_tasks=test_tasks)
        prober = Prober(
            ledger, spec, cycle, await read(partial(cycles.load_finished_attempts, cycle=cycle)), report_progress
        )
        async with open_attempt_runner(settings, ledger) as attempts:
            runner = _CycleRunner(prober, spec, tasks, ExperimentArm(TRAINING, attempts, settings, spec, None), priors)
            await (runner.apply_held_edit() if cycle.state == "held" else runner.run(supplied))
    return cycle


@dataclass
class _CycleRunner:
    prober: Prober
    spec: ImproveSpec
    tasks: TaskSet
    arm: ExperimentArm
    priors: Sequence[Experience]

    async def run(self, supplied: str | None) -> None:
        prober, cycle = self.prober, self.prober.cycle
        training_tasks = self.tasks.get_tasks("training")[: MAX_TRAINING_TASKS if supplied is None else 1]
        try:
            supplied_candidates = None if supplied is None else parse_candidates(supplied)
            await self._start_cycle(len(training_tasks), len(supplied_candidates) if supplied_candidates else 2)
            training = await Training.run(prober, self.arm, training_tasks)
            parent = await self._load_parent_revision(training)
            candidates = await self._load_candidates() or supplied_candidates or await self._propose(training, parent)
            trials = await self._probe(parent, candidates)
        except InvalidProposal as error:
            attempt_count = MAX_PROPOSAL_ATTEMPTS if supplied is None else 1
            return await prober.transact(partial(self._record_failure, error=error, attempt_count=attempt_count))
        parameters = GateParameters(
            margin=self.spec.margin,
            earlier_uses=cycle.earlier_uses or 0,
            observe_only=self.spec.observe_only,
            token_budget=self.spec.budget.tokens,
            tokens_spent=cycle.spent.tokens,
            price_spent=cycle.spent.price,
        )
        reflect = partial(self._reflect, training) if self.spec.reflect else None
        return await compose_decision(
            prober, {candidate.id: candidate for candidate in candidates}, trials, parameters, training.summary, reflect
        )

    async def apply_held_edit(self) -> None:
        """Apply a held edit from its recorded trials, without new attempts or another use of the test tasks."""
        prober, cycle = self.prober, self.prober.cycle
        prober.report_progress(f"Applying the held edit of {cycle.id}, based on its recorded trials")
        stored = await prober.read(lambda session: find_record(session, cycle.probe_record or ""))
        assert stored is not None and cycle.ending is not None
        probe, parameters = (
            stored.record["payload"],
            msgspec.convert(cycle.ending["gate"] | {"observeOnly": False}, GateParameters),
        )
        candidates = {candidate.id: candidate for candidate in await self._load_candidates()}
        summary = await prober.load_content(probe["evidenceSummary"])
        await compose_decision(prober, candidates, msgspec.convert(probe["trials"], list[Trial]), parameters, summary)

    async def _start_cycle(self, training_count: int, candidate_count: int) -> None:
        prober, cycle, validation_count = self.prober, self.prober.cycle, len(self.tasks.get_tasks("validation"))
        attempt_count = training_count + validation_count * (1 + candidate_count) + 2 * len(cycle.test_tasks)
        prober.check_attempts(attempt_count)
        await prober.transact(partial(cycles.save_parts, parts=self.tasks.parts))
        await prober.save_cycle()
        sizes = f"{training_count} training, {validation_count} validation and {len(cycle.test_tasks)} test tasks"
        prober.report_progress(
            f"{cycle.id}: {sizes}; up to {attempt_count} attempts, of which {len(prober.finished)} are finished"
        )

    async def _load_parent_revision(self, training: Training) -> Revision:
        prober, cycle = self.prober, self.prober.cycle
        cycle.route = cycle.route or training.route
        if cycle.route is None:
            return Revision()  # The first attempt exhausted the token budget.
        parent = await prober.read(
            lambda session: revisions.get_active_revision(session, prober.ledger.keys, cycle.scope)
        )
        cycle.parent = cycle.parent or parent.id
        await prober.save_cycle()
        return parent

    async def _load_candidates(self) -> list[Candidate]:
        return list(map(Candidate.model_validate, await self.prober.load_content(self.prober.cycle.proposal) or []))

    async def _propose(self, training: Training, parent: Revision) -> list[Candidate]:
        prober, cycle = self.prober, self.prober.cycle
        if not prober.has_tokens():
            return []
        prober.report_progress(
            "Proposing" if cycle.project else "Proposing, without tool output: no project_label is set"
        )
        stored_experiences = await prober.read(
            lambda session: experience.list_in_scope(session, prober.ledger.keys, cycle.scope)
        )
        return await self._create_proposer().propose(
            parent, await training.load_evidence(), select_offered([*stored_experiences, *self.priors])
        )

    async def _probe(self, parent: Revision, candidates: Sequence[Candidate]) -> list[Trial]:
        prober = self.prober
        revised = {_create_trial(candidate): apply_edit(parent, candidate.edit) for candidate in candidates}
        await prober.transact(partial(self._save_proposal, candidates=candidates))
        control = replace(self.arm, name="control", revision=parent)
        trials = [_mark_skipped(trial) for trial, revision in revised.items() if revision == parent]
        changed = {trial: revision for trial, revision in revised.items() if revision != parent}
        arms = {
            trial: replace(control, name=trial.candidate_id, revision=revision) for trial, revision in changed.items()
        }
        if arms:
            trials += await prober.compare_arms("validation", control, arms, self.tasks.get_tasks("validation"))
        validation_gate = await asyncio.to_thread(Gate, trials, GateParameters(self.spec.margin))
        picked = {trial: arm for trial, arm in arms.items() if trial.candidate_id == validation_gate.picked}
        if picked and prober.has_tokens() and validation_gate.why != "mixed-token-sources":
            trials += await prober.compare_arms("test", control, picked, await self._use_test_tasks())
        return trials

    async def _use_test_tasks(self) -> list[Task]:
        cycle = self.prober.cycle
        if cycle.earlier_uses is None:
            await self.prober.transact(partial(cycles.use_test_tasks, cycle=cycle))
        return [self.tasks.by_digest[digest] for digest in cycle.test_tasks]

    async def _reflect(self, training: Training, entry: Experience) -> Experience:
        if not self.prober.has_tokens():
            return entry
        try:
            return await self._create_proposer().reflect(entry, await training.load_evidence())
        except InvalidProposal as error:
            self.prober.report_progress(f"The reflection was rejected ({error.reason}): {error}")
            rejection = {"candidateId": entry.candidate_id, "reason": error.reason}
            self.prober.ledger.write(Event("reflection/refused", self.prober.get_record_fields() | rejection))
            return entry

    def _create_proposer(self) -> Proposer:
        route, spec = self.prober.cycle.route, self.spec
        assert route is not None
        dialect, model = spec.proposer_dialect or route.dialect, spec.proposer_model or route.model
        prices = self.arm.price_book.find_ratios(model, urlsplit(self.arm.settings.upstream or "").hostname or "")
        return Proposer(self.arm.settings, dialect, model, partial(self.prober.add_usage, prices=prices))

    def _save_proposal(self, transaction: Transaction, candidates: Sequence[Candidate]) -> None:
        content = self.prober.create_content(
            [{"candidateId": candidate.id} | candidate.model_dump() for candidate in candidates]
        )
        transaction.apply(content)
        self.prober.cycle.proposal = content.digest
        cycles.save_cycle(transaction, self.prober.cycle)

    def _record_failure(self, transaction: Transaction, error: InvalidProposal, attempt_count: int) -> None:
        transaction.apply(content := self.prober.create_content(str(error)))
        payload = self.prober.get_record_fields() | {
            "reason": error.reason,
            "attempts": attempt_count,
            "lastError": content.digest,
        }
        self.prober.close_cycle(transaction, transaction.apply(Event("propose/failed", payload)))


def _create_trial(candidate: Candidate) -> Trial:
    edit = candidate.edit
    return Trial(candidate.id, candidate.type, edit.component, edit.operation, edit.content_hash, valid=False)


def _mark_skipped(trial: Trial) -> Trial:
    return msgspec.structs.replace(trial, error="not-applicable" if trial.component in NOT_APPLICABLE else "no-change")
