// The holdout report and the back-off decisions.

import { getJson } from "./api.js";
import { renderInterval } from "./charts.js";
import { h } from "./dom.js";
import { formatDollars, formatNumber, formatPercent } from "./format.js";
import { renderBadge, renderCard, renderCode, renderEmptyCard, renderHeading, renderNotice, renderTable } from "./widgets.js";

const TONES = { paying: "good", trying: "plain", "backed-off": "warn", cheaper: "good", dearer: "bad" };
const renderVerdictBadge = (name) => renderBadge(TONES[name] ?? "plain", name.replaceAll("-", " "));
const formatRatio = (ratio) => Number(ratio.toPrecision(3));
const formatMean = (value) => (value == null ? null : formatNumber(value < 100 ? value : Math.round(value)));

const DECISION_COLUMNS = [
  { title: "Harness", cell: (route) => route.harness },
  { title: "Model", cell: (route) => route.model },
  { title: "Decision", cell: (route) => renderVerdictBadge(route.decision) },
  { title: "Reason", cell: (route) => route.reason },
];

export async function render({ region, watch }) {
  watch({ event: ["call/", "cache/"] });
  const content = await region(async () => {
    const { backoff, holdout } = await getJson("savings");
    return h("div.stack", renderComparisons(holdout), renderDecisions(backoff));
  });
  return [renderHeading("Savings", "Only what was measured against a control counts as saved."), content];
}

function renderComparisons({ routes, caveat }) {
  if (!routes.length) {
    return renderEmptyCard("Nothing to compare with", h("p", caveat), renderCode("Hold out one conversation in ten", "foregone serve --upstream URL --holdout 0.1"));
  }
  return [routes.map(renderComparison), renderNotice("warn", caveat)];
}

function renderComparison(route) {
  const { cached, cache_write, output } = route.prices;
  const ratios = `input costs 1, cached input ${formatRatio(cached)}, a cache write ${formatRatio(cache_write)} and output ${formatRatio(output)}`;
  const units = `Means per conversation. Dollars are list prices. Price: ${ratios}.`;
  const dollars = { label: "Dollars", ...route.usd, format: route.usd ? formatDollars : () => "unpriced" };
  const measures = [dollars, ...Object.values(route.measures).map((measure) => ({ ...measure, format: formatMean }))];
  const bounds = measures.flatMap(({ saving }) => (saving ? [saving.low, saving.high] : []));
  const [from, to] = [Math.min(0, ...bounds) - 0.05, Math.max(0, ...bounds) + 0.05];
  const formatRange = ({ low, high }) => `${formatPercent(low)} to ${formatPercent(high)}`;
  const columns = [
    { title: "Measure", cell: (row) => row.label },
    { title: `Held out (${formatNumber(route.control.measured)})`, numeric: true, cell: (row) => row.format(row.control) },
    { title: `Foregone (${formatNumber(route.treated.measured)})`, numeric: true, cell: (row) => row.format(row.treated) },
    { title: "Saved", numeric: true, cell: ({ saving }) => saving && formatPercent(saving.value) },
    { title: "95% interval", numeric: true, cell: ({ saving }) => saving && formatRange(saving) },
    { title: "Against zero", minor: true, cell: ({ saving }) => saving && renderInterval(saving, from, to, formatRange(saving)) },
  ];
  return renderCard(
    `${route.harness} with ${route.model}`,
    h("p", renderVerdictBadge(route.verdict), " ", route.words),
    renderTable(columns, measures),
    [units, ...route.notes].map((note) => h("p.muted", note)),
  );
}

function renderDecisions({ enabled, routes }) {
  return renderCard(
    "Back-off",
    !enabled && renderNotice("plain", "Back-off is disabled (backoff = false). These would be its decisions."),
    routes.length ? renderTable(DECISION_COLUMNS, routes) : h("p.muted", "No conversation has been asked for plans yet."),
  );
}
