// Shared UI components. A tone is "good", "bad", "warn", "accent" or "plain".

import { setChildren, h } from "./dom.js";
import { formatTimestamp, formatNumber, UNKNOWN } from "./format.js";

const MAX_DISPLAYED_CHARACTERS = 20_000;

export const formatSentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
export const renderBadge = (tone, text) => h(`span.badge.${tone}`, {}, text);
export const renderNotice = (tone, ...content) => h(`p.notice.${tone}`, {}, content);
export const renderTime = (iso) => (iso ? h("time", { datetime: iso, title: iso }, formatTimestamp(iso)) : UNKNOWN);
export const renderHeading = (title, ...subtitle) => h("header.heading", h("h1", {}, title), subtitle.length > 0 && h("p.muted", subtitle));
export const renderCard = (title, ...content) => h("section.card", title && h("h2", {}, title), content);
export const renderEmptyCard = (title, ...content) => h("section.card.empty", h("h2", title), content);

/** renderFacts({ Model: "x" }). Null values are omitted. */
export function renderFacts(values) {
  const known = Object.entries(values).filter(([, value]) => value != null);
  return h("dl.facts", known.map(([name, value]) => h("div", h("dt", name), h("dd", {}, value))));
}

/** Headline numbers: renderStats([["Calls", "12", "an optional note"]]). */
export function renderStats(items) {
  const renderItem = ([name, value, note]) => h("div", h("dt", name), h("dd", {}, value), note && h("dd.note", {}, note));
  return h("dl.stats", items.map(renderItem));
}

/** renderTable([{ title, cell: (row) => content, numeric, minor }], rows). A narrow screen hides minor columns. */
export function renderTable(columns, rows) {
  const getAttributes = (column) => ({ class: [column.numeric && "numeric", column.minor && "minor"].filter(Boolean).join(" ") });
  const head = h("tr", columns.map((column) => h("th", { scope: "col", ...getAttributes(column) }, column.title)));
  const renderRow = (row) => h("tr", columns.map((column) => h("td", getAttributes(column), column.cell(row) ?? UNKNOWN)));
  return h("div.scroll", h("table", h("thead", head), h("tbody", rows.map(renderRow))));
}

export function renderCopyButton(text, description) {
  const button = h("button.quiet.copy", { "aria-label": `Copy ${description}`, "aria-live": "polite", onclick: copyText }, "Copy");
  async function copyText() {
    try {
      await navigator.clipboard.writeText(text);
      setChildren(button, "Copied");
    } catch {
      setChildren(button, "Clipboard access denied");
    }
    setTimeout(() => setChildren(button, "Copy"), 1500);
  }
  return button;
}

/** Text, or any other value as JSON, under a title with a copy button. */
export function renderCode(title, value) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  const hiddenCount = text.length - MAX_DISPLAYED_CHARACTERS;
  return h(
    "figure.code",
    h("figcaption", h("span", title), renderCopyButton(text, title.toLowerCase())),
    h("pre", { tabindex: 0 }, text.slice(0, MAX_DISPLAYED_CHARACTERS)),
    hiddenCount > 0 && h("p.muted", `${formatNumber(hiddenCount)} more characters are not shown. Copy includes them.`),
  );
}

/** Pagination buttons. `cursorStack` holds the cursors up to this page, and `next` that of the older page. */
export function renderPager(cursorStack, next, onNavigate) {
  return (cursorStack.length > 0 || next != null) && h(
    "div.row.pager",
    h("button", { disabled: cursorStack.length === 0, onclick: () => onNavigate(cursorStack.slice(0, -1)) }, "Newer"),
    h("button", { disabled: next == null, onclick: () => onNavigate([...cursorStack, next]) }, "Older"),
  );
}

/** The empty state of a store with no calls. */
export function renderGettingStarted(title, description) {
  return renderEmptyCard(
    title,
    h("p.muted", description),
    renderCode("Run one agent", "foregone exec --upstream https://api.anthropic.com -- claude"),
    renderCode("Or keep a proxy running, and point your agent at it", "foregone serve --upstream https://api.openai.com/v1"),
    renderCode("Or look at a scripted run, with no key", "foregone demo --state-dir demo-state && foregone panel --state-dir demo-state"),
    h("p.muted", "If you expected data, check that the proxy and the panel have the same ", h("code", "--state-dir"), " or ", h("code", "--store"), "."),
  );
}
