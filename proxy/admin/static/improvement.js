// Cycles and probes with the gate's evidence, revisions, and experiences.

import { getJson } from "./api.js";
import { renderInterval } from "./charts.js";
import { h, buildHref, svg } from "./dom.js";
import { formatCompact, formatDuration, formatNumber, formatPercent, formatCount } from "./format.js";
import { renderBadge, renderCard, renderCode, renderEmptyCard, renderFacts, renderHeading, renderNotice, renderStats, renderTable, renderTime } from "./widgets.js";

const EVENTS = ["call/", "propose/", "probe/", "compose/", "revision/"];
const TONES = { applied: "good", active: "good", accepted: "good", probed: "accent", regression: "bad", rejected: "bad", "propose/failed": "bad", "cost-limit": "warn" };

const renderTonedBadge = (name) => renderBadge(TONES[name] ?? "plain", name);
const formatSigned = (value) => `${value > 0 ? "+" : ""}${formatPercent(value)}`;
const formatInterval = ({ estimate, low, high }) => `${formatSigned(estimate)} (${formatSigned(low)} to ${formatSigned(high)})`;
const formatScope = ({ project, harness, model }) => harness && `${harness} with ${model}${project ? ` in ${project}` : ""}`;
const renderLink = (kind, id) => id && h("a.mono.id", { href: buildHref(["improvement", kind, id]) }, id);

export async function render({ path: [kind, id], region, watch }) {
  watch({ event: EVENTS });
  if (kind === "cycles") return region(async () => renderCycle(await getJson(`cycles/${encodeURIComponent(id)}`)));
  if (kind === "revisions") return region(async () => renderRevision(await getJson(`revisions/${encodeURIComponent(id)}`)));
  const loadOverview = async () => renderOverview(...(await Promise.all([getJson("improvement"), getJson("experiences")])));
  return [renderHeading("Improvement", "Edits are applied only on the evidence of paired attempts."), await region(loadOverview)];
}

const CYCLE_COLUMNS = [
  { title: "Cycle", cell: (row) => renderLink("cycles", row.id) },
  { title: "Started", minor: true, cell: (row) => renderTime(row.startedAt) },
  { title: "Outcome", cell: (row) => renderTonedBadge(row.outcome) },
  { title: "Pairs", numeric: true, minor: true, cell: (row) => formatNumber(row.evidence?.test?.pairs) },
  { title: "Success", minor: true, cell: (row) => plotInterval(row.evidence?.test?.success, 0.5, "Change in success", row.evidence?.margin) },
  { title: "Cost", minor: true, cell: (row) => plotInterval(row.evidence?.test?.cost, 1, "Change in cost") },
  { title: "Tokens spent", numeric: true, minor: true, cell: (row) => formatCompact(row.spent.tokens) },
];
const REVISION_COLUMNS = [
  { title: "Revision", cell: (row) => renderLink("revisions", row.id) },
  { title: "State", cell: (row) => renderTonedBadge(row.state) },
  { title: "Scope", minor: true, cell: formatScope },
  { title: "Applied", minor: true, cell: (row) => renderTime(row.applied_at) },
  { title: "Evidence", minor: true, cell: (row) => renderLink("cycles", row.cycle) },
];
const EXPERIENCE_COLUMNS = [
  { title: "Outcome", cell: (row) => [renderTonedBadge(row.adoption), row.heldBack && [" ", renderBadge("plain", "held back")]] },
  { title: "Edit", cell: (row) => [h("span.muted", `${row.operation} in ${row.component}: `), row.content] },
  { title: "Condition", minor: true, cell: (row) => row.condition.failurePattern },
  { title: "Scope", minor: true, cell: formatScope },
  { title: "Trials", numeric: true, minor: true, cell: (row) => formatNumber(row.trials) },
  { title: "Confidence", numeric: true, cell: (row) => [row.confidence.toFixed(3), !row.offered && " (not offered)"] },
];

function renderOverview({ counts, cycles, revisions }, { experiences }) {
  if (!counts.cycles) {
    return renderEmptyCard("No cycle has run yet", h("p", "Compare Foregone with going direct, or try an edit, on your own tasks."), renderCode("Commands", "foregone probe probe.toml\nforegone improve improve.toml"));
  }
  const renderList = (title, columns, rows, emptyText) => renderCard(title, rows.length ? renderTable(columns, rows) : h("p.muted", emptyText));
  return [
    renderCard(null, renderStats([["Cycles and probes", formatNumber(counts.cycles)], ["Revisions", formatNumber(counts.revisions)], ["Experiences", formatNumber(counts.experiences)]])),
    renderList("Newest cycles and probes", CYCLE_COLUMNS, cycles),
    renderList("Revisions", REVISION_COLUMNS, revisions, "Nothing has been applied, so conversations get the default."),
    renderList("Experiences", EXPERIENCE_COLUMNS, experiences, "Only passing edits and regressions create experiences."),
  ];
}

/** Plot `change` on an axis from -axisLimit to +axisLimit, with a red line at -margin. */
function plotInterval(change, axisLimit, label, margin) {
  if (!change) return null;
  const description = `${label}: ${formatInterval(change)}${margin ? `; the margin is ${formatPercent(margin)}` : ""}`;
  const chart = renderInterval({ ...change, value: change.estimate }, -axisLimit, axisLimit, description);
  const x = `${50 - (50 * margin) / axisLimit}%`;
  if (margin) chart.append(svg("line.margin", { x1: x, x2: x, y1: 0, y2: 20, stroke: "var(--bad)", "stroke-width": 2 }));
  return chart;
}

function renderCycle(cycle) {
  const { ending, evidence, spent } = cycle;
  const fields = {
    Outcome: renderTonedBadge(cycle.outcome),
    Started: renderTime(cycle.startedAt),
    Trigger: cycle.trigger,
    Scope: cycle.route && formatScope({ ...cycle.route, project: cycle.project }),
    Parent: renderLink("revisions", cycle.parent),
    Revision: renderLink("revisions", ending?.revision),
    Spent: `${formatCount(spent.attempts, "attempt")}, ${formatNumber(spent.tokens)} tokens`,
    "Break-even after": evidence?.verdict === "apply" && evidence.breakEvenTasks ? formatCount(evidence.breakEvenTasks, "task") : null,
    "Invalid pairs": evidence?.voidPairs || null,
  };
  return [
    renderHeading(cycle.kind === "probe" ? "Probe" : "Cycle", h("span.mono", cycle.id)),
    cycle.words && renderNotice(TONES[cycle.outcome] ?? "plain", cycle.words),
    ending?.event === "propose/failed" && renderNotice("bad", `${ending.reason}: ${cycle.error ?? "the details are pruned"}`),
    renderCard(null, renderFacts(fields)),
    evidence && renderComparisons(evidence),
    evidence?.test && renderMeans(ending.baselineMetrics, ending.candidateMetrics),
    cycle.candidates?.length > 0 && renderCard("Candidates", h("div.stack", cycle.candidates.map(renderCandidate))),
  ];
}

function renderCandidate({ candidateId, candidateType, edit }) {
  return renderCode(`${candidateId} (${candidateType}): ${edit.operation} in ${edit.component}`, edit.content);
}

function renderComparisons({ validation = {}, test, picked, margin, level }) {
  const stages = [...Object.entries(validation).map(([id, result]) => ["Validation", id, result]), ["Test", picked, test]];
  const rows = stages.filter(([, , result]) => result).map(([stage, id, result]) => ({ stage, id, ...result }));
  const computeAxisLimit = (name) => Math.min(1, 1.1 * Math.max(2 * margin, ...rows.flatMap((row) => (row[name] ? [-row[name].low, row[name].high] : []))));
  const createIntervalCell = (name, marginLine) => (row) => row[name] && [plotInterval(row[name], computeAxisLimit(name), `Change in ${name}`, marginLine), h("div.muted", formatInterval(row[name]))];
  const columns = [
    { title: "Stage", cell: (row) => [row.stage, row.id && h("div.mono.muted", row.id.slice(0, 11))] },
    { title: "Pairs", numeric: true, minor: true, cell: (row) => formatNumber(row.pairs) },
    { title: "Gained", numeric: true, minor: true, cell: (row) => formatNumber(row.gains) },
    { title: "Lost", numeric: true, minor: true, cell: (row) => formatNumber(row.losses) },
    { title: "Change in success", cell: createIntervalCell("success", margin) },
    { title: "Change in cost", cell: createIntervalCell("cost") },
  ];
  const legend = `The dashed line is no change. Success must stay to the right of the red line, a loss of ${formatPercent(margin)}. The test's level is ${formatPercent(level)}. Cost is that of a typical task; the bill follows the mean price.`;
  return rows.length > 0 && renderCard("Evidence", renderTable(columns, rows), h("p.muted", legend));
}

function renderMeans(control, candidate) {
  const rows = [
    ["Success", "completion", formatPercent],
    ["Provider calls", "stepCount", formatNumber],
    ["Failed tool calls", "toolFailures", formatNumber],
    [`Tokens, ${control.tokenCostSource}`, "tokenCost", formatCompact],
    ["Of those, cached", "cachedTokens", formatCompact],
    ["Price, in fresh input tokens", "price", formatCompact],
    ["Dollars, at list prices", "usd", (value) => (value == null ? "unpriced" : `$${value.toFixed(4)}`)],
    ["Time", "durationMs", formatDuration],
  ];
  const createArmColumn = (title, values) => ({ title, numeric: true, cell: ([, name, format]) => format(values[name]) });
  return renderCard("Mean per test task", renderTable([{ title: "Measure", cell: ([title]) => title }, createArmColumn("Control", control), createArmColumn("Candidate", candidate)], rows));
}

function renderRevision({ id, applications, diff, comparedWith, sections }) {
  const canRollBack = applications.some((row) => row.state !== "rolled-back");
  const texts = Object.entries(sections).map(([component, text]) => renderCode(component, text));
  return [
    renderHeading("Revision", h("span.mono", id)),
    renderCard(null, applications.length ? renderTable(REVISION_COLUMNS, applications) : h("p.muted", "The default: only Foregone's plan prompt.")),
    diff.length > 0 && renderCard("Changes", renderCode(`Against ${comparedWith}`, diff.join("\n"))),
    texts.length > 0 && renderCard("Sections", h("div.stack", texts)),
    canRollBack && renderCard("Rollback", renderCode("Command", `foregone revisions rollback ${id}`)),
  ];
}
