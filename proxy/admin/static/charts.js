// Charts that fill their container's width. A tone is one of those in widgets.js, or "soft", "teal" or "amber".

import { h, svg } from "./dom.js";
import { formatCompact, formatNumber } from "./format.js";

const MIN_SLOTS = 10;

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 1.5, 2, 3, 4, 5, 6, 8, 10].map((factor) => factor * unit).find((top) => top >= value);
}

function renderLegend(series) {
  return h("ul.legend", series.map(({ name, tone }) => h("li", h(`span.swatch.${tone}`), name)));
}

function describeValues(series, values, format) {
  return values.map((value, index) => `${series[index].name}: ${format(value)}`);
}

/** Stacked bars: renderBarChart("Tokens per call", [{ name, tone }], [{ label, values: [one for each series], note }]). */
export function renderBarChart(title, series, points, { formatTick = formatCompact, formatValue = formatNumber } = {}) {
  const getTotal = (point) => point.values.reduce((sum, value) => sum + (value ?? 0), 0);
  const top = roundUp(Math.max(0, ...points.map(getTotal)));
  const slots = Math.max(points.length, MIN_SLOTS);
  const renderBar = (point, index) => {
    let y = 100;
    const parts = point.values.map((value, position) => {
      const height = (100 * (value ?? 0)) / top;
      return svg(`rect.${series[position].tone}`, { x: index + 0.12, width: 0.76, y: (y -= height), height });
    });
    const lines = [point.label, ...describeValues(series, point.values, formatValue), point.note].filter(Boolean);
    const target = svg("rect.target", { x: index, width: 1, y: 0, height: 100 });
    return svg("g", svg("title", lines.join("\n")), target, parts);
  };
  const frame = { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  const ends = h("div.ends", { "aria-hidden": "true" }, h("span", points[0]?.label), points.length > 3 && h("span", points.at(-1).label));
  ends.style.width = `${(100 * points.length) / slots}%`;
  return h(
    "figure.chart",
    h("figcaption", h("span", title), series.length > 1 && renderLegend(series)),
    h("div.scale", { "aria-hidden": "true" }, [top, top / 2, 0].map((value) => h("span", formatTick(value)))),
    svg("svg", frame, points.map(renderBar)),
    ends,
  );
}

/** One horizontal bar with a segment for each series. `maxTotal` fills the width. */
export function renderStackedBar(series, values, maxTotal, format) {
  let x = 0;
  const segments = values.map((value, index) => {
    const width = (100 * value) / (maxTotal || 1);
    x += width;
    return svg(`rect.${series[index].tone}`, { x: x - width, width, height: 1 });
  });
  const frame = { viewBox: "0 0 100 1", preserveAspectRatio: "none", role: "img" };
  return svg("svg.stacked", frame, svg("title", describeValues(series, values, format).join("\n")), segments);
}

/** An estimate and its interval on a line from `from` to `to`, with a mark at zero. */
export function renderInterval({ low, value, high }, from, to, label) {
  const x = (position) => `${(100 * (Math.min(Math.max(position, from), to) - from)) / (to - from)}%`;
  return svg(
    "svg.interval",
    { role: "img", "aria-label": label },
    svg("title", label),
    svg("line.zero", { x1: x(0), x2: x(0), y1: 0, y2: 20 }),
    svg("line.range", { x1: x(low), x2: x(high), y1: 10, y2: 10 }),
    svg("circle.accent", { cx: x(value), cy: 10, r: 4.5 }),
  );
}
