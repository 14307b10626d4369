// One conversation: its totals, token charts, timeline and selected plan.

import { getJson } from "./api.js";
import { renderBarChart } from "./charts.js";
import { h, buildHref } from "./dom.js";
import { formatNumber, formatPercent, shortenId } from "./format.js";
import { renderSubstitutionNote } from "./labels.js";
import { PlanPane } from "./plan.js";
import { renderTimeline } from "./timeline.js";
import { renderCard, renderCopyButton, renderFacts, renderNotice, renderPager, renderStats, renderTime } from "./widgets.js";

const CHARTED_CALLS = 100;
const TIMELINE_ENTRIES = 30;

export async function renderConversation(page) {
  const base = `conversations/${encodeURIComponent(page.path[0])}`;
  const view = { kind: "all", cursorStack: [], chartCursorStack: [], plan: page.query.plan, step: Number(page.query.step ?? 0) };
  const updateView = (region, changes) => {
    Object.assign(view, changes);
    return page.update(region);
  };
  const select = async (plan, step) => {
    history.replaceState(null, "", buildHref(["conversations", page.path[0]], { plan, step }));
    await Promise.all([updateView(planRegion, { plan, step }), page.update(turns)]);
  };
  const pane = new PlanPane(select);
  const actions = {
    select: (plan, step) => select(plan, step).then(() => scrollToPlan(planRegion)),
    change: (changes) => updateView(turns, changes).then(() => turns.querySelector(".timeline")?.scrollTo(0, 0)),
  };

  let id;
  const [summary, chart, turns, planRegion] = await Promise.all([
    page.region(async () => {
      const totals = await getJson(base);
      id = totals.id;
      return renderSummary(totals);
    }),
    page.region(async () => {
      const { calls, next } = await getJson(`${base}/calls`, { before: view.chartCursorStack.at(-1), limit: CHARTED_CALLS });
      const chartPager = renderPager(view.chartCursorStack, next, (chartCursorStack) => updateView(chart, { chartCursorStack }));
      return calls.some((call) => call.usage) || chartPager ? renderCard(null, renderCharts(calls.toReversed()), chartPager) : null;
    }),
    page.region(async () => {
      const query = { kind: view.kind, before: view.cursorStack.at(-1), limit: TIMELINE_ENTRIES };
      return renderTimeline(await getJson(`${base}/timeline`, query), view, actions);
    }),
    page.region(async () => pane.render(view.plan ?? (await getNewestPlan(base)), view.step)),
  ]);
  page.watch({ conversation: id });
  return [summary, chart, h("div.workbench", turns, planRegion)];
}

async function getNewestPlan(base) {
  const { entries } = await getJson(`${base}/timeline`, { kind: "plans", limit: 1 });
  return entries[0]?.record.payload.plan;
}

/** On a narrow screen the plan is below the timeline. */
function scrollToPlan(planRegion) {
  const { top } = planRegion.getBoundingClientRect();
  if (top < 0 || top > innerHeight * 0.6) planRegion.scrollIntoView();
  planRegion.querySelector(".node[aria-pressed=true]")?.focus();
}

function renderSummary(totals) {
  const title = h("div.row", h("h1", "Conversation ", h("span.mono", shortenId(totals.id))), renderCopyButton(totals.id, "the conversation's id"));
  const labels = {
    Harness: totals.harness,
    Provider: totals.provider,
    Model: totals.model,
    Revision: totals.revision && h("span.mono", totals.revision),
    Started: renderTime(totals.started_at),
    "Last record": renderTime(totals.last_at),
  };
  return [
    h("header.heading.titled", title, renderFacts(labels)),
    totals.mode !== "planning" && totals.mode_words && renderNotice("plain", `This conversation gets no plans. ${totals.mode_words}`),
    renderCard(null, renderStats([...getCountStats(totals), ...getTokenStats(totals)]), renderSubstitutionNote(totals)),
  ];
}

function getCountStats(totals) {
  const guards = `${formatNumber(totals.guards_failed)} failed, ${formatNumber(totals.guards_unknown)} unknown`;
  return [
    ["Turns", formatNumber(totals.turns)],
    ["Provider calls", formatNumber(totals.calls), `${formatNumber(totals.failed_calls)} failed`],
    ["Substitutions", formatNumber(totals.substitutions), `${formatNumber(totals.certificates)} certified`],
    ["Guards passed", formatNumber(totals.guards_passed), guards],
    ["Plans", formatNumber(totals.plans), `${formatNumber(totals.rejected_plans)} rejected`],
  ];
}

function getTokenStats(totals) {
  const formatMeasured = (count) => formatNumber(totals.measured_calls ? count : null);
  const unmeasured = totals.calls - totals.measured_calls;
  return [
    ["Input tokens", formatMeasured(totals.input_tokens), unmeasured ? `no usage in ${formatNumber(unmeasured)} of the calls` : "measured"],
    ["Cached tokens", formatMeasured(totals.cached_tokens), `${formatPercent(totals.cached_tokens / totals.input_tokens)} of input`],
    ["Output tokens", formatMeasured(totals.output_tokens), "measured"],
  ];
}

function renderCharts(calls) {
  const getPoints = (values) => calls.map(({ call, usage }) => ({ label: `Call ${formatNumber(call)}`, values: values(usage) }));
  const input = [{ name: "Cached", tone: "soft" }, { name: "Not cached", tone: "plain" }];
  return h(
    "div.columns",
    renderBarChart("Input tokens per provider call", input, getPoints((usage) => [usage?.cached, usage && Math.max(0, usage.input - usage.cached)])),
    renderBarChart("Output tokens per provider call", [{ name: "Output", tone: "plain" }], getPoints((usage) => [usage?.output])),
  );
}
