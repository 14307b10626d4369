// Builds elements. A string only ever becomes a text node, and the Content Security Policy forbids innerHTML.

// Control and bidirectional characters could hide or reorder a command, so they are shown as escapes.
const INVISIBLE = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]|\r(?!\n)/g;

export function escapeInvisible(text) {
  return String(text).replace(INVISIBLE, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Replaces an element's children. They may be nested arrays; null, undefined and false are omitted. */
export function setChildren(element, ...children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  element.replaceChildren(...present.map((child) => (child instanceof Node ? child : escapeInvisible(child))));
  return element;
}

function buildElement(create, selector, parts) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.classList.add(...classes);
  return setChildren(element, parts);
}

/** h("a.quiet", { href, onclick }, "text", child). The attributes are optional. Never pass stored objects as children. */
export function h(selector, ...parts) {
  return buildElement((tag) => document.createElement(tag), selector, parts);
}

export function svg(selector, ...parts) {
  return buildElement((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, parts);
}

/** The URL of a page: buildHref(["runs", id], { tab: "log" }). */
export function buildHref(path, query = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return `#/${path.map((part) => encodeURIComponent(String(part).toWellFormed())).join("/")}${parameters.size ? `?${parameters}` : ""}`;
}

/** Like setChildren, but preserves the focus, open <details> and scroll offsets. */
export function rerender(element, ...children) {
  const listFocusable = () => [...element.querySelectorAll("a, button, summary, input, select, [tabindex]")];
  const listScrollable = () => [...element.querySelectorAll(".scroll, pre")];
  const focused = listFocusable().find((node) => node === document.activeElement);
  const focusIndex = listFocusable().indexOf(focused);
  const open = [...element.querySelectorAll("details")].map((node) => node.open);
  const offsets = listScrollable().map((node) => [node.scrollLeft, node.scrollTop]);
  setChildren(element, children);
  element.querySelectorAll("details").forEach((node, index) => { node.open = open[index] ?? node.open; });
  listScrollable().forEach((node, index) => offsets[index]?.some(Boolean) && node.scrollTo(...offsets[index]));
  if (focused) {
    const sameLink = focused.hasAttribute("href") && listFocusable().find((node) => node.getAttribute("href") === focused.getAttribute("href"));
    (sameLink || listFocusable()[focusIndex])?.focus({ preventScroll: true });
  }
}
