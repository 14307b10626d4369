// A conversation's turns and plan events, newest first.

import { h } from "./dom.js";
import { formatDuration, formatNumber, formatCount } from "./format.js";
import { renderBadge, renderCard, renderPager, renderTime } from "./widgets.js";
import { describeDoubt, renderOutcome, renderState } from "./labels.js";

const KINDS = { all: "All", substituted: "Substituted", provider: "Provider", plans: "Plans" };
const CALL_ERRORS = {
  unreachable: "The provider could not be reached.",
  "broken-reply": "The provider's reply was interrupted.",
  "client-left": "The agent disconnected before the reply ended.",
};
const REBUILD_REASONS = {
  "plan-missing": "An earlier plan could not be read, so its steps went to the provider as ordinary turns.",
  "result-takes-no-text": "A result cannot hold text, so its steps went to the provider as ordinary turns.",
  "thinking-refused": "The provider refused earlier signed thinking, so that was dropped.",
};
const RENEWAL_TRIGGERS = { tools: "While a tool ran.", idle: "After a final answer.", step: "For a served step." };

const renderCall = (payload, summary) => h("span.mono.clipped", h("b", payload.tool), " ", summary);
const renderNote = (...texts) => h("span.muted", texts.filter(Boolean).join(" "));

// Each function returns a tone, a title and the detail lines.
const ENTRIES = {
  "call/completed": ({ usage, status, error, durationMs }) => {
    const failed = error || status >= 400;
    const tokens = usage ? `${formatNumber(usage.input)} in, ${formatNumber(usage.output)} out` : "No usage reported";
    const errorNote = failed && renderNote(CALL_ERRORS[error] ?? `The provider answered with status ${status}.`);
    return [failed ? "bad" : "plain", "Provider", renderNote(`${tokens} · ${formatDuration(durationMs)}`), errorNote];
  },
  "cache/renewed": ({ usage, status, error, trigger }) => {
    if (error || status >= 400) return ["warn", "Cache renewal failed", renderNote(CALL_ERRORS[error] ?? (status ? `The provider answered with status ${status}.` : error))];
    const tokens = usage ? `${formatNumber(usage.cached)} tokens read, ${formatNumber(usage.cacheWrite)} written.` : "No usage reported.";
    return ["soft", "Cache renewed", renderNote(RENEWAL_TRIGGERS[trigger], tokens)];
  },
  "step/substituted": (payload, { summary, state, result, words }) => [
    "accent",
    `Substituted step ${payload.step}`,
    renderCall(payload, summary),
    h("span.row", renderState(state), result && renderOutcome(result)),
    words && renderNote(words),
  ],
  "step/deferred": (payload, { words }) => [
    "warn",
    `Plan stopped before step ${payload.step}`,
    renderNote(words ?? payload.reason, describeDoubt(payload.receipt)),
    payload.receipt && h("span.row", renderNote("Previous call:"), renderOutcome(payload.receipt)),
  ],
  "plan/stored": (payload, { summary }) => ["soft", `Plan of ${formatCount(payload.steps.length, "step")}`, renderCall(payload, summary)],
  "plan/rejected": (payload, { words }) => ["bad", "Plan rejected", h("span.row", renderBadge("bad", payload.reason)), words && renderNote(words)],
  "view/rebuilt": ({ reason }) => ["warn", "The provider's view was rebuilt", renderNote(REBUILD_REASONS[reason] ?? reason)],
  "view/trimmed": ({ results, droppedBytes }) => ["soft", "Old results trimmed", renderNote(`${formatCount(results, "result")}, ${formatCount(droppedBytes, "byte")}`)],
};

export function renderTimeline({ entries, next }, view, { select, change }) {
  const renderFilter = ([kind, label]) => h("button", { "aria-pressed": String(kind === view.kind), onclick: () => change({ kind, cursorStack: [] }) }, label);
  return renderCard(
    null,
    h("div.row.spread", h("h2", "Timeline"), h("span.note", "Newest first")),
    h("div.segments", { role: "group", "aria-label": "Show" }, Object.entries(KINDS).map(renderFilter)),
    entries.length
      ? h("ol.timeline.scroll", { tabindex: 0, "aria-label": "Timeline" }, entries.map((entry) => renderEntry(entry, view, select)))
      : h("p.muted", "No entries match this filter."),
    renderPager(view.cursorStack, next, (cursorStack) => change({ cursorStack })),
  );
}

function renderEntry(entry, view, select) {
  const { event, payload, recordedAt } = entry.record;
  const { plan, step = 0 } = payload;
  const [tone, title, ...lines] = ENTRIES[event](payload, entry);
  const turn = entry.turn != null && h("span.muted", `Turn ${formatNumber(entry.turn)} · `);
  const content = [h("span.title", h("span", turn, title), renderTime(recordedAt)), lines];
  const current = plan === view.plan && step === view.step;
  const body = plan
    ? h("button.entry", { "aria-current": current && "true", onclick: () => select(plan, step) }, content)
    : h("div.entry", content);
  return h(`li.${tone}`, { class: entry.turn == null ? "between" : null }, body);
}
