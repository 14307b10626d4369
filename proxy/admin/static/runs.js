// The Runs page: the list of runs, a run's details and its artifacts.

import { getJson } from "./api.js";
import { h, buildHref } from "./dom.js";
import { formatDuration, formatNumber, formatCount, shortenId } from "./format.js";
import { renderBadge, renderCard, renderCode, renderEmptyCard, renderFacts, renderHeading, renderNotice, renderPager, formatSentence, renderStats, renderTable, renderTime } from "./widgets.js";

const STATE_TONES = { verified: "good", integrated: "good", rejected: "bad", conflict: "bad", blocked: "bad", paused: "warn", cancelled: "plain" };
const NEXT_COMMANDS = { verified: "integrate", paused: "resume", blocked: "resolve", conflict: "integrate --preview" };

const renderState = (run) => renderBadge(STATE_TONES[run.state] ?? "accent", run.draining ? `${run.state}, then pausing` : run.state);
const renderRunLink = (id) => h("a.mono.id", { href: buildHref(["runs", id]) }, id);
const formatUsage = (used, limit) => (limit == null ? formatNumber(used) : `${formatNumber(used)} of ${formatNumber(limit)}`);
const fetchRun = (id, part, query) => getJson(["runs", encodeURIComponent(id), part].filter(Boolean).join("/"), query);

const COLUMNS = [
  { title: "Run", cell: (run) => renderRunLink(run.id) },
  { title: "State", cell: renderState },
  { title: "Task", cell: (run) => run.title },
  { title: "Created", minor: true, cell: (run) => renderTime(run.created_at) },
  { title: "Attempts", numeric: true, minor: true, cell: ({ budget }) => formatUsage(budget.spent_attempts, budget.attempts) },
  { title: "Tokens", numeric: true, minor: true, cell: ({ budget }) => formatUsage(budget.spent_tokens, budget.tokens) },
];

export async function render(page) {
  const [id] = page.path;
  if (id && page.query.artifact) return renderArtifact(id, page.query);
  page.watch({ event: ["run/", "call/"] });
  if (id) return Promise.all([page.region(async () => renderDetails(await fetchRun(id))), page.region(() => renderChanges(id, page.query))]);
  let cursors = [];
  const showPage = (newCursors) => {
    cursors = newCursors;
    page.update(list);
  };
  const list = await page.region(async () => {
    const { runs, next } = await getJson("runs", { before: cursors.at(-1) });
    return runs.length ? renderCard(null, renderTable(COLUMNS, runs), renderPager(cursors, next, showPage)) : renderEmptyState();
  });
  return [renderHeading("Runs"), list];
}

function renderEmptyState() {
  return renderEmptyCard(
    "No runs yet",
    h("p.muted", "A run has an agent do one task in a copy of your project, under a budget, and checks the result."),
    renderCode("Start one", "foregone run run.toml"),
  );
}

function renderDetails(run) {
  const { budget, spec } = run;
  const relatedRuns = run.chain.filter((other) => other.id !== run.id);
  return [
    renderHeading(run.id, renderState(run), " ", run.title),
    renderCard(
      null,
      renderStats([
        ["Attempts", formatUsage(budget.spent_attempts, budget.attempts)],
        ["Tokens", formatUsage(budget.spent_tokens, budget.tokens)],
        ["Repairs", formatNumber(run.repairs)],
        ["Revision", formatNumber(run.revision)],
      ]),
      renderFacts({
        Project: run.project,
        Scope: spec.scope.join(", "),
        Created: renderTime(run.created_at),
        "Shares its budget with": relatedRuns.length ? relatedRuns.map((other) => [renderRunLink(other.id), " ", renderState(other), " "]) : null,
      }),
    ),
    run.reasons.length > 0 && renderCard("Reasons", run.reasons.map((reason) => renderCode(reason.code, reason.detail))),
    run.attempts.length > 0 && renderCard("Attempts", renderTable(buildAttemptColumns(run), run.attempts)),
    run.review && renderCard("Review", renderTable(buildVerdictColumns(spec), run.review.verdicts)),
    renderCard(null, renderCode("Task", spec.task), NEXT_COMMANDS[run.state] && renderCode("Next", `foregone runs ${NEXT_COMMANDS[run.state]} ${run.id}`)),
  ];
}

function buildAttemptColumns(run) {
  const renderConversationLink = (id) => h("div", h("a.mono.id", { href: buildHref(["conversations", id]) }, shortenId(id)));
  const renderArtifactLink = (attempt, name) => {
    const query = name === "changes.json" ? { attempt: attempt.id } : { artifact: `${attempt.id}/${name}` };
    return h("div", h("a", { href: buildHref(["runs", run.id], query) }, query.attempt ? "changes" : name));
  };
  return [
    { title: "Attempt", cell: (attempt) => `${run.attempts.indexOf(attempt) + 1}, ${attempt.role}` },
    { title: "Ended", cell: ({ ending, exit_code }) => (ending === "exited" ? `exit code ${exit_code}` : ending) },
    { title: "Gate", cell: ({ refused_for }) => refused_for && renderGateResult(refused_for) },
    { title: "Time", numeric: true, minor: true, cell: ({ duration_ms }) => duration_ms && formatDuration(duration_ms) },
    { title: "Calls", numeric: true, minor: true, cell: ({ metered }) => formatNumber(metered.calls) },
    { title: "Tokens", numeric: true, minor: true, cell: ({ metered }) => formatTokens(metered) },
    { title: "Conversation", cell: ({ conversations }) => (conversations.length ? conversations.map(renderConversationLink) : null) },
    { title: "Evidence", cell: (attempt) => Object.keys(attempt.artifacts).map((name) => renderArtifactLink(attempt, name)) },
  ];
}

const renderGateResult = (codes) => (codes.length ? [...new Set(codes)].map((reasonCode) => [renderBadge("bad", reasonCode), " "]) : renderBadge("good", "passed"));
const formatTokens = (metered) => formatNumber(metered.tokens) + (metered.estimated_tokens ? ` and ${formatNumber(metered.estimated_tokens)} estimated` : "");

function buildVerdictColumns(spec) {
  return [
    { title: "Requirement", cell: (verdict) => spec.requirements[verdict.requirement - 1] },
    { title: "Verdict", cell: (verdict) => (verdict.met ? renderBadge("good", "pass") : renderBadge("bad", "fail")) },
    { title: "Reason", cell: (verdict) => verdict.why },
  ];
}

async function renderChanges(id, { attempt, offset }) {
  const run = await fetchRun(id);
  if (!attempt && !run.candidate?.digest) return null;
  const showsPreview = !attempt && ["verified", "conflict"].includes(run.state);
  try {
    const page = await fetchRun(id, showsPreview ? "preview" : "changes", { attempt, offset });
    const renderPath = (row) => (row.after ? h("a.mono", { href: buildHref(["runs", id], { artifact: `${page.attempt}/files/${row.path}` }) }, row.path) : row.path);
    const columns = [
      { title: "File", cell: renderPath },
      { title: "Change", cell: (row) => [row.kind, " ", !row.in_scope && renderBadge("bad", "out of scope")] },
      showsPreview && { title: "Write-back", cell: (row) => renderBadge(row.action === "conflict" ? "bad" : "plain", row.action) },
    ];
    const title = `${formatCount(page.total, "changed file")} in attempt ${run.attempts.findIndex((entry) => entry.id === page.attempt) + 1}`;
    return renderCard(title, page.total > 0 && renderTable(columns.filter(Boolean), page.changes), renderNextPageLink(id, { attempt }, page.next));
  } catch (error) {
    return renderNotice("bad", formatSentence(error.message));
  }
}

async function renderArtifact(id, { artifact: name, offset }) {
  const page = await fetchRun(id, "artifact", { name, offset, limit: 16_000 });
  const subtitle = [renderRunLink(id), `, ${formatCount(page.bytes, "byte")}, checked against its digest`];
  return [renderHeading(name.slice(name.indexOf("/") + 1), subtitle), renderCard(null, renderCode("Text", page.text), renderNextPageLink(id, { artifact: name }, page.next))];
}

const renderNextPageLink = (id, query, offset) => offset != null && h("p", h("a", { href: buildHref(["runs", id], { ...query, offset }) }, "Next page"));
