// The graph's zoom. Until the user sets one, a wide plan is scaled to fit, down to MIN_AUTO_ZOOM.

import { setChildren, h } from "./dom.js";

const [MIN_ZOOM, MIN_AUTO_ZOOM, MAX_ZOOM, ZOOM_FACTOR] = [0.1, 0.65, 2, 1.25];

export class Zoom {
  #value = 1;
  #isUserSet = false;
  #frame;
  #label;

  /** Returns the zoom buttons, which control `frame` once it is in the document. */
  renderControls(frame) {
    const label = h("button", { title: "Actual size", onclick: () => this.#select(1) });
    applyZoom(frame, label, this.#value);
    new ResizeObserver(() => frame.isConnected && this.#attach(frame, label)).observe(frame);
    return h(
      "div.segments",
      { role: "group", "aria-label": "Zoom" },
      h("button", { "aria-label": "Zoom out", onclick: () => this.#select(this.#value / ZOOM_FACTOR) }, "−"),
      label,
      h("button", { "aria-label": "Zoom in", onclick: () => this.#select(this.#value * ZOOM_FACTOR) }, "+"),
      h("button", { onclick: () => this.#select(Math.min(1, ...Object.values(this.#getFitZooms()))) }, "Fit"),
    );
  }

  #attach(frame, label) {
    [this.#frame, this.#label] = [frame, label];
    if (!this.#isUserSet) requestAnimationFrame(() => frame.isConnected && this.#set(Math.max(MIN_AUTO_ZOOM, Math.min(1, this.#getFitZooms().horizontal))));
  }

  #select(value) {
    this.#isUserSet = true;
    this.#set(Math.min(MAX_ZOOM, Math.max(MIN_ZOOM, value)));
  }

  #set(value) {
    this.#value = value;
    applyZoom(this.#frame, this.#label, value);
  }

  /** The zoom levels at which the graph exactly fits the frame's width and height. */
  #getFitZooms() {
    const { paddingTop, maxHeight } = getComputedStyle(this.#frame);
    const { width, height } = this.#frame.firstChild.style;
    const margin = 2 * parseFloat(paddingTop) + 3;
    return {
      horizontal: (this.#frame.clientWidth - margin) / parseFloat(width),
      vertical: (parseFloat(maxHeight) - margin) / parseFloat(height),
    };
  }
}

function applyZoom(frame, label, value) {
  frame.firstChild.style.zoom = value;
  setChildren(label, `${Math.round(value * 100)}%`);
}
