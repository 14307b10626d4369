// All conversations, newest first.

import { getJson } from "./api.js";
import { renderConversation } from "./conversation.js";
import { h, buildHref } from "./dom.js";
import { formatCompact, formatNumber, formatPercent, formatCount, shortenId, UNKNOWN } from "./format.js";
import { renderSubstitutionNote } from "./labels.js";
import { renderBadge, renderCard, renderGettingStarted, renderHeading, renderNotice, renderPager, formatSentence, renderStats, renderTable, renderTime } from "./widgets.js";

// In these modes calls get no plans, for a reason that the user can change.
const EXPLAINED_MODES = ["reviewed", "unrecognised", "refused", "code-mode", "server-state"];
const MAX_NOTICES = 4;

const formatMeasured = (row, tokens) => (row.measured_calls ? formatCompact(tokens) : null);
const COLUMNS = [
  { title: "Conversation", cell: (row) => h("a.mono.id", { href: buildHref(["conversations", row.id]) }, shortenId(row.id)) },
  { title: "Started", minor: true, cell: (row) => renderTime(row.started_at) },
  { title: "Harness", cell: (row) => [row.harness ?? UNKNOWN, " ", row.mode && row.mode !== "planning" && renderBadge("plain", row.mode)] },
  { title: "Model", minor: true, cell: (row) => row.model },
  { title: "Turns", numeric: true, cell: (row) => formatNumber(row.turns) },
  { title: "Substituted", numeric: true, cell: (row) => formatNumber(row.substitutions) },
  { title: "Plans", numeric: true, minor: true, cell: (row) => formatNumber(row.plans) },
  { title: "Input", numeric: true, minor: true, cell: (row) => formatMeasured(row, row.input_tokens) },
  { title: "Cached", numeric: true, minor: true, cell: (row) => formatPercent(row.cached_tokens / row.input_tokens) },
  { title: "Output", numeric: true, minor: true, cell: (row) => formatMeasured(row, row.output_tokens) },
];

export async function render(page) {
  if (page.path.length) return renderConversation(page);
  page.watch({ event: ["call/", "plan/", "step/"] });
  let cursorStack = [];
  const onNavigate = (cursors) => {
    cursorStack = cursors;
    page.update(list).then(() => list.scrollIntoView({ block: "nearest" }));
  };
  const [summary, list] = await Promise.all([
    page.region(async () => renderOverview(await getJson("status"))),
    page.region(async () => {
      const { conversations, next } = await getJson("conversations", { before: cursorStack.at(-1) });
      return conversations.length ? renderCard(null, renderTable(COLUMNS, conversations), renderPager(cursorStack, next, onNavigate)) : renderEmptyState();
    }),
  ]);
  return [h("div.row.spread", renderHeading("Conversations"), renderSearchForm()), summary, list];
}

function renderOverview({ store, counters, routes }) {
  const items = [
    ["Conversations", formatNumber(counters.conversations)],
    ["Provider calls", formatNumber(counters.calls), `${formatNumber(counters.failed_calls)} failed`],
    ["Substitutions", formatNumber(counters.substitutions), `${formatNumber(counters.certificates)} certified`],
    ["Plans", formatNumber(counters.plans), `${formatNumber(counters.rejected_plans)} rejected`],
    ["Input tokens", formatMeasured(counters, counters.input_tokens) ?? formatNumber(null), "as the provider reported"],
    ["Output tokens", formatMeasured(counters, counters.output_tokens) ?? formatNumber(null), "as the provider reported"],
  ];
  return [
    store.problems.map((problem) => renderNotice("bad", `The store is unavailable, so no step is substituted: ${problem}`)),
    counters.calls > 0 && renderCard(null, renderStats(items), renderSubstitutionNote(counters)),
    routes.flatMap(renderModeNotices).slice(0, MAX_NOTICES),
  ];
}

function renderModeNotices({ model, modes }) {
  const explained = modes.filter((mode) => EXPLAINED_MODES.includes(mode.name));
  return explained.map((mode) => renderNotice("warn", `${formatCount(mode.count, "call")} to ${model || "the provider"} got no plans. ${mode.words}`));
}

function renderEmptyState() {
  return renderGettingStarted("No conversations yet", "Run an agent through Foregone, and its conversation appears here as it happens.");
}

function renderSearchForm() {
  const label = "Find a conversation or record id";
  const input = h("input", { type: "search", "aria-label": label, placeholder: label, required: true, oninput: () => input.setCustomValidity("") });
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      location.hash = await resolveLink(input.value.trim());
    } catch (error) {
      input.setCustomValidity(formatSentence(error.message));
      input.reportValidity();
    }
  };
  return h("form.finder", { role: "search", onsubmit }, input);
}

async function resolveLink(id) {
  const path = encodeURIComponent(id);
  if (!id.startsWith("led-")) return buildHref(["conversations", (await getJson(`conversations/${path}`)).id]);
  const { conversation, plan, step } = (await getJson(`records/${path}`)).record.payload;
  if (!conversation) throw new Error("that record belongs to no conversation");
  return buildHref(["conversations", conversation], { plan, step });
}
