// The figures of `foregone cost`, as charts.

import { getJson } from "./api.js";
import { renderBarChart, renderStackedBar } from "./charts.js";
import { h, buildHref } from "./dom.js";
import { formatCompact, formatCount, formatDollars, formatNumber, formatPercent, shortenId } from "./format.js";
import { renderBadge, renderCard, renderCode, renderEmptyCard, renderGettingStarted, renderHeading, renderNotice, renderStats, renderTable } from "./widgets.js";

const DAY_MS = 86_400_000;
const REFRESH_INTERVAL_MS = 2000;
const MAX_TABLE_ROWS = 50;
const MAX_CONTEXT_ROWS = 8;
const MAX_LISTED_MODELS = 5;
const MAX_CHARTED_DAYS = 366;

const GROUPINGS = { day: "Day", model: "Model", harness: "Harness", conversation: "Conversation", user: "User", project: "Project", session: "Session" };
const PERIODS = { 1: "Today", 7: "Last 7 days", 30: "Last 30 days", 90: "Last 90 days", all: "All time" };
const PARTS = [
  { key: "cache_read", name: "Cache reads", tone: "soft" },
  { key: "first_write", name: "First writes", tone: "plain" },
  { key: "input", name: "Uncached input", tone: "teal" },
  { key: "output", name: "Output", tone: "accent" },
  { key: "cache_miss", name: "Cache misses", tone: "bad" },
  { key: "renewal", name: "Renewals", tone: "amber" },
];
const MISS_CAUSES = {
  expired: "The cache expired",
  tools_changed: "The tools changed",
  system_changed: "The system prompt changed",
  model_changed: "The model changed",
  history_changed: "The history changed",
  trimmed: "Foregone trimmed",
  unknown: "Unknown cause",
};
const OVERHEADS = { renewals: "Renewals", plan_prompt: "The plan prompt", retries: "Retries" };
const PRICE_TABLE_EXAMPLE = '[prices."MODEL"]\ninput = 3\ncache_read = 0.3\ncache_write = 3.75\noutput = 15';

// Without a price or without usage, the cost is unknown rather than zero.
const isUnpriced = (row) => row.unpriced_calls + row.calls_without_usage > 0 && row.usd === 0;
const describeUnpriced = (row) => (row.unpriced_calls > 0 ? "unpriced" : "no usage");
const sumValues = (values) => Object.values(values).reduce((sum, value) => sum + value, 0);
const getPartValues = (row) => PARTS.map(({ key }) => row.parts[key]);
const formatDay = (timestampMs) => new Date(timestampMs).toISOString().slice(0, 10);
const formatRowDollars = (row, usd) => (isUnpriced(row) ? describeUnpriced(row) : formatDollars(usd));

export async function render({ query, region, watch, update }) {
  const view = { by: query.by ?? "model", days: query.days ?? "30" };
  if (!Object.hasOwn(PERIODS, view.days)) throw new Error(`days must be one of ${Object.keys(PERIODS).join(", ")}`);
  const renderSelect = (label, name, options) => {
    const onchange = ({ target }) => {
      view[name] = target.value;
      history.replaceState(null, "", buildHref(["cost"], view));
      update(content);
    };
    const renderOption = ([value, text]) => h("option", { value, selected: value === view[name] }, text);
    return h("label.row", h("span.muted", label), h("select", { onchange }, Object.entries(options).map(renderOption)));
  };
  watch({ event: ["call/", "cache/", "view/"], refreshIntervalMs: REFRESH_INTERVAL_MS });
  const content = await region(() => renderReport({ ...view }));
  const heading = renderHeading("Cost", "The usage that providers reported, at list prices. Your invoice may differ.");
  const controls = h("div.row.controls", renderSelect("Period", "days", PERIODS), renderSelect("Group by", "by", GROUPINGS));
  return [h("div.row.spread", heading, controls), content];
}

async function renderReport({ by, days }) {
  const since = days === "all" ? null : formatDay(Date.now() - (days - 1) * DAY_MS);
  const [daily, grouped] = await Promise.all([...new Set(["day", by])].map((grouping) => getJson("cost", { by: grouping, since })));
  const { total, advice, unpriced_models: unpricedModels } = daily;
  if (!daily.rows.length) return renderEmptyState();
  const hasPrices = !isUnpriced(total);
  return [
    renderCard(null, renderTotals(total), hasPrices && renderDailyChart(daily.rows, since)),
    total.unpriced_calls > 0 && renderUnpricedNotice(total, unpricedModels),
    total.calls_without_usage > 0 && renderNotice("warn", `No dollar figure includes the ${formatCount(total.calls_without_usage, "call")} for which the provider reported no usage.`),
    advice.length > 0 && renderAdvice(advice),
    renderGroups(by, grouped ?? daily),
    hasPrices && h("div.columns", renderMisses(total), renderOverhead(total)),
    renderContext(total.context),
  ];
}

async function renderEmptyState() {
  const { conversations } = await getJson("conversations", { limit: 1 });
  return conversations.length
    ? renderEmptyCard("No calls in this period", h("p.muted", "Choose a longer period to see earlier calls."))
    : renderGettingStarted("No calls yet", "Run an agent through Foregone, and this page shows what it costs and why.");
}

function renderTotals(total) {
  const getShareStat = (name, usd) => [name, formatRowDollars(total, usd), total.usd > 0 && `${formatPercent(usd / total.usd)} of the total`];
  return renderStats([
    ["Total", formatRowDollars(total, total.usd), total.unpriced_calls > 0 && total.usd > 0 && "without the unpriced calls"],
    ["Calls", formatNumber(total.calls), `${formatCount(total.renewal_calls, "renewal")}, ${formatNumber(total.unpriced_calls)} unpriced`],
    getShareStat("Cache misses", total.parts.cache_miss),
    getShareStat("Spent by Foregone", sumValues(total.foregone)),
  ]);
}

/** Days without calls get an empty slot, so that the horizontal axis is linear. */
function renderDailyChart(rows, since) {
  const rowsByDay = new Map(rows.map((row) => [row.key, row]));
  const days = [...rowsByDay.keys()];
  const lastMs = Math.max(Date.parse(days.at(-1)), since ? Date.parse(formatDay(Date.now())) : 0);
  const dayCount = Math.min((lastMs - Date.parse(since ?? days[0])) / DAY_MS + 1, MAX_CHARTED_DAYS);
  const points = Array.from({ length: dayCount }, (_, index) => {
    const label = formatDay(lastMs - (dayCount - 1 - index) * DAY_MS);
    const row = rowsByDay.get(label);
    const values = row && !isUnpriced(row) ? getPartValues(row) : [];
    return { label, values, note: row?.unpriced_calls ? formatCount(row.unpriced_calls, "unpriced call") : null };
  });
  return h("div.tall", renderBarChart("Dollars by day (UTC)", PARTS, points, { formatTick: formatDollars, formatValue: formatDollars }));
}

function renderUnpricedNotice({ unpriced_calls }, models) {
  const names = models.slice(0, MAX_LISTED_MODELS).map((model) => model || "an unnamed model").join(", ");
  return h(
    "div.stack",
    renderNotice("warn", `No dollar figure includes the ${formatCount(unpriced_calls, "unpriced call")}. There is no price for ${names}${models.length > MAX_LISTED_MODELS ? " and others" : ""}.`),
    h("details", h("summary", "Add a model's price"), renderCode("In foregone.toml, in dollars per million tokens", PRICE_TABLE_EXAMPLE)),
  );
}

function renderAdvice(advice) {
  const renderItem = ({ usd, setting, description }) => h("li", h("b.numeric", formatDollars(usd)), h("p", {}, description, " ", setting && h("code", {}, setting)));
  return renderCard("Largest avoidable parts", h("ul.advice", advice.map(renderItem)), h("p.note", "Each amount is what that part cost. A change may avoid only some of it."));
}

function renderGroups(by, { rows, total }) {
  const sorted = by === "day" ? rows.toReversed() : rows;
  const maxUsd = rows.reduce((max, row) => Math.max(max, row.usd), 0);
  const renderUnpricedCount = (row) => row.unpriced_calls > 0 && !isUnpriced(row) && h("div.note", `+ ${formatNumber(row.unpriced_calls)} unpriced`);
  const getPartColumn = ({ key, name }) => ({ title: name, numeric: true, minor: true, cell: (row) => (isUnpriced(row) ? null : formatDollars(row.parts[key])) });
  const columns = [
    { title: GROUPINGS[by], cell: (row) => (row === total ? h("b", "Total") : renderGroupKey(by, row.key)) },
    { title: "Calls", numeric: true, cell: (row) => formatNumber(row.calls) },
    { title: "Cost", numeric: true, cell: (row) => (isUnpriced(row) ? renderBadge("warn", describeUnpriced(row)) : [h("b", formatDollars(row.usd)), renderUnpricedCount(row)]) },
    { title: "Parts", minor: true, cell: (row) => row !== total && row.usd > 0 && renderStackedBar(PARTS, getPartValues(row), maxUsd, formatDollars) },
    ...PARTS.map(getPartColumn),
  ];
  return renderCard(
    `By ${by}`,
    h("div.groups", renderTable(columns, [...sorted.slice(0, MAX_TABLE_ROWS), total])),
    rows.length > MAX_TABLE_ROWS && h("p.note", `The first ${MAX_TABLE_ROWS} of ${formatNumber(rows.length)} rows. `, h("code", `foregone cost --by ${by}`), " prints all."),
  );
}

function renderGroupKey(by, key) {
  if (!key) return h("span.muted", `No ${by}`);
  return by === "conversation" ? h("a.mono.id", { href: buildHref(["conversations", key]) }, shortenId(key)) : key;
}

/** Labelled bars for [name, value] pairs, largest first. */
function renderRanking(entries, tone, format) {
  const sorted = entries.toSorted((a, b) => b[1] - a[1]);
  const renderItem = ([name, value]) => h("li", h("span", {}, name), renderStackedBar([{ name, tone }], [value], sorted[0][1], format), h("span.numeric", format(value)));
  return h("ul.ranking", sorted.map(renderItem));
}

function listNonzeroAmounts(amounts, labels) {
  return Object.entries(amounts).filter(([, usd]) => usd > 0).map(([key, usd]) => [labels[key] ?? key, usd]);
}

function renderMisses({ misses }) {
  const entries = listNonzeroAmounts(misses, MISS_CAUSES);
  return renderCard(
    "Cache misses by cause",
    entries.length ? renderRanking(entries, "bad", formatDollars) : h("p", "None in this period."),
    h("p.note", "Tokens that an earlier call had cached, and that were paid for again."),
  );
}

function renderOverhead({ foregone }) {
  const entries = listNonzeroAmounts(foregone, OVERHEADS);
  return renderCard(
    "Foregone's own spending",
    entries.length ? renderRanking(entries, "amber", formatDollars) : h("p", "None in this period."),
    h("p.note", "Included in the total. Only a ", h("a", { href: buildHref(["savings"]) }, "holdout"), " measures what it buys."),
  );
}

function renderContext({ schemas, results }) {
  const renderSection = (title, tokensByName) => {
    const entries = Object.entries(tokensByName).sort((a, b) => b[1] - a[1]);
    const remainder = entries.splice(MAX_CONTEXT_ROWS);
    return entries.length > 0 && h(
      "div.part",
      h("h3", title),
      renderRanking(entries, "plain", formatCompact),
      remainder.length > 0 && h("p.note", `${formatNumber(remainder.length)} more, with ${formatCompact(sumValues(remainder.map(([, tokens]) => tokens)))} tokens`),
    );
  };
  const sections = [renderSection("Schemas, by tool or MCP server", schemas), renderSection("Results, by tool", results)];
  return sections.some(Boolean) && renderCard("What fills the context", h("div.columns", sections), h("p.note", "Tokens, estimated from bytes, and counted once per conversation."));
}
