// A plan as a tree, rooted at the model's call. The nodes are buttons positioned over the SVG edges.

import { h, svg } from "./dom.js";
import { describeGuard, renderOutcome, STATES } from "./labels.js";

const NODE = { width: 204, height: 70 };
const GAP = { x: 16, y: 46 };

/** Each leaf gets the next column, and a parent is centred above its children. */
function computeLayout(steps) {
  const positions = new Map();
  let columns = 0;
  const setPosition = (number, depth) => {
    const childXs = steps.filter((step) => step.after === number).map((step) => setPosition(step.step, depth + 1));
    const x = childXs.length ? (childXs[0] + childXs.at(-1)) / 2 : columns++ * (NODE.width + GAP.x);
    positions.set(number, { x, y: depth * (NODE.height + GAP.y) });
    return x;
  };
  setPosition(0, 0);
  const height = Math.max(...[...positions.values()].map(({ y }) => y)) + NODE.height;
  return { positions, width: columns * (NODE.width + GAP.x) - GAP.x, height };
}

function setPixelStyles(element, pixels) {
  for (const [name, value] of Object.entries(pixels)) element.style[name] = `${value}px`;
  return element;
}

function renderEdge(step, from, to) {
  const [top, bend] = [from.y + NODE.height, from.y + NODE.height + 12];
  const d = `M${from.x + NODE.width / 2} ${top}V${bend}H${to.x + NODE.width / 2}V${to.y}m-4 -5l4 5l4 -5`;
  return svg("path", { d, class: step.substitution ? "taken" : null });
}

function renderGuardLabel(step, { x, y }) {
  const text = step.guard && `if ${describeGuard(step.guard).slice(0, 200)}`;
  return text && setPixelStyles(h("div.guard", h("span.clipped", { title: text }, text)), { left: x, top: y - 28, width: NODE.width });
}

function renderNode(step, { x, y }, selected, select) {
  const [tone, state] = step.step ? STATES[step.state] : ["plain", "The model's call"];
  const button = h(
    `button.node.${tone}`,
    { "aria-pressed": String(step.step === selected), onclick: () => select(step.step) },
    h("span.clipped", step.step > 0 && h("span.muted", `${step.step} `), h("b", step.tool)),
    h("span.clipped.mono", step.summary ?? "(pruned)"),
    h("span.foot", h("span.clipped", state), step.result && renderOutcome(step.result)),
  );
  return setPixelStyles(button, { left: x, top: y, ...NODE });
}

/** `root` is the model's call, in the shape of a step. */
export function renderGraph(root, steps, selected, select) {
  const { positions, width, height } = computeLayout(steps);
  const servedLast = steps.toSorted((one, other) => Boolean(one.substitution) - Boolean(other.substitution));
  const canvas = h(
    "div.canvas",
    svg("svg", { width, height, "aria-hidden": "true" }, servedLast.map((step) => renderEdge(step, positions.get(step.after), positions.get(step.step)))),
    renderNode(root, positions.get(0), selected, select),
    steps.map((step) => [renderGuardLabel(step, positions.get(step.step)), renderNode(step, positions.get(step.step), selected, select)]),
  );
  return h("div.graph.scroll", { role: "group", "aria-label": "The plan's steps" }, setPixelStyles(canvas, { width, height }));
}
