// Re-renders a page's regions when records arrive.

import { followEvents } from "./api.js";
import { h, rerender } from "./dom.js";

const REFRESH_INTERVAL_MS = 500;

export class Live {
  #regions = [];
  #stale = false;
  #refreshing = false;

  constructor(signal, onState) {
    this.signal = signal;
    this.onState = onState;
  }

  /** Returns an element with the result of `render`, which is called again when records arrive. */
  async region(render) {
    const element = h("div.stack", await render());
    this.#regions.push({ element, render, rendered: element.cloneNode(true) });
    return element;
  }

  /** A hidden tab closes its stream, because a browser allows only six connections per host. */
  watch({ refreshIntervalMs = REFRESH_INTERVAL_MS, ...filter }) {
    let stream;
    const resubscribe = () => {
      stream?.abort();
      if (document.hidden) return;
      stream = new AbortController();
      const signal = AbortSignal.any([this.signal, stream.signal]);
      followEvents(filter, signal, { onChange: () => this.#refresh(refreshIntervalMs), onState: this.onState });
    };
    document.addEventListener("visibilitychange", resubscribe, { signal: this.signal });
    resubscribe();
  }

  async #refresh(intervalMs) {
    this.#stale = true;
    if (this.#refreshing) return;
    this.#refreshing = true;
    while (this.#stale && !this.signal.aborted) {
      this.#stale = false;
      try {
        await Promise.all(this.#regions.map(({ element }) => this.update(element, { unlessInUse: true })));
        if (!this.signal.aborted) this.onState(null);
      } catch (error) {
        this.#stale = true;
        if (!this.signal.aborted) this.onState(error);
      }
      await new Promise((resolve) => setTimeout(resolve, intervalMs));
    }
    this.#refreshing = false;
  }

  /** Re-renders one region immediately. With `unlessInUse`, postpones that while it is clicked or selected. */
  async update(element, { unlessInUse = false } = {}) {
    const region = this.#regions.find((entry) => entry.element === element);
    const updateId = (region.updateId = Symbol());
    const rendered = h("div.stack", await region.render());
    if (region.updateId !== updateId || rendered.isEqualNode(region.rendered)) return;
    if (unlessInUse && isInUse(element)) {
      this.#stale = true;
      return;
    }
    region.rendered = rendered.cloneNode(true);
    rerender(element, [...rendered.childNodes]);
  }
}

function isInUse(element) {
  const selection = getSelection();
  return element.matches(":active") || (!selection.isCollapsed && selection.containsNode(element, true));
}
