// Display text for guards, receipts and step states.

import { h } from "./dom.js";
import { renderBadge } from "./widgets.js";

// A certificate is not a success, so only a step's own result is ever green or red.
export const STATES = {
  certified: ["accent", "Certified"],
  awaiting: ["plain", "Awaiting its result"],
  uncertified: ["warn", "Not certified"],
  deferred: ["warn", "Not served"],
  "not-reached": ["soft", "Not reached"],
};
const OUTCOME_TONES = { ok: "good", failed: "bad", denied: "bad" };
const DOUBTS = {
  "unknown-status": "The result has a status that Foregone does not know.",
  "masked-status": "A pipe or a list of commands hides the exit code.",
  "hidden-status": "This harness hides some failures of that command.",
  "no-status": "The harness reported no exit code.",
  "unknown-form": "The result has a format that the harness's profile cannot parse.",
  "invalid-call": "The call does not match its tool's schema.",
  unsigned: "The result has no valid signed receipt.",
};

export const renderState = (state) => renderBadge(...STATES[state]);

export function renderSubstitutionNote({ substitutions }) {
  return substitutions > 0 && h(
    "p.note",
    "A substitution is one served step; only a holdout measures savings. ",
    "Certified means that the step's result was recorded, whether it succeeded or failed.",
  );
}

export function renderOutcome({ outcome, exitCode }) {
  const label = outcome === "unknown" ? "outcome unknown" : outcome;
  return renderBadge(OUTCOME_TONES[outcome] ?? "warn", exitCode ? `${label}, exit ${exitCode}` : label);
}

export function describeDoubt(receipt) {
  return receipt?.doubt ? (DOUBTS[receipt.doubt] ?? `The outcome is in doubt: ${receipt.doubt}.`) : null;
}

/** Describes the condition on the previous call's result. */
export function describeGuard(guard) {
  const quote = JSON.stringify;
  const describeEach = (texts, verb) => [texts ?? []].flat().map((text) => `output ${verb} ${quote(text)}`);
  return [
    guard.return_code == null ? "ok" : `exit ${quote(guard.return_code)}`,
    ...describeEach(guard.stdout_contains, "has"),
    ...describeEach(guard.stdout_lacks, "lacks"),
    ...describeEach(guard.stdout_equals, "is"),
    guard.stderr_empty != null && `stderr is ${guard.stderr_empty ? "" : "not "}empty`,
    guard.json_equals && `JSON at ${quote(guard.json_equals.path)} is ${quote(guard.json_equals.value)}`,
  ].filter(Boolean).join(" and ");
}
