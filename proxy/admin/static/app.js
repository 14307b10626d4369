// The page layout and router. #/runs/ID is rendered by runs.js, which exports
//
//   async function render({ path, query, region, watch, update })
//
// `path` is ["ID"] and `query` an object. It returns the page's content. `await region(render)` returns an element that
// is re-rendered for each record that matches the filter passed to `watch({ event: ["run/"], conversation })`,
// at most once per `refreshIntervalMs`, an optional field of that filter.
// `update(element)` re-renders a region immediately.

import { setChildren, h, buildHref } from "./dom.js";
import { Live } from "./live.js";
import { renderNotice, formatSentence } from "./widgets.js";

const PAGES = { cost: "Cost", conversations: "Conversations", savings: "Savings", runs: "Runs", improvement: "Improvement" };
const THEMES = ["auto", "light", "dark"];

const navigation = h("nav", { "aria-label": "Pages" });
const state = h("span.state", { role: "status" });
const main = h("main", { tabindex: -1 });
let pageController;

export function start() {
  const skip = h("button.skip", { onclick: () => main.focus() }, "Skip to the content");
  const brand = h("a.brand", { href: "#/" }, h("span", { "aria-hidden": "true" }, "»"), "Foregone");
  setChildren(document.body, skip, h("header.top", h("div", brand, navigation, state, renderThemeButton())), main);
  addEventListener("hashchange", () => openPage().then(() => main.focus({ preventScroll: true })));
  openPage();
}

async function openPage() {
  pageController?.abort();
  const { signal } = (pageController = new AbortController());
  const live = new Live(signal, showState);
  let filter = null;
  let content;
  try {
    const { name, path, query } = parseLocation();
    showNavigation(name);
    const { render } = await import(`./${name}.js`);
    content = await render({
      path,
      query,
      region: (renderRegion) => live.region(renderRegion),
      watch: (value) => { filter = value; },
      update: (element) => live.update(element).catch(showState),
    });
  } catch (error) {
    content = [h("h1", "This page cannot be shown"), renderNotice("bad", formatSentence(error.message))];
    filter = null;
  }
  if (signal.aborted) return;
  setChildren(main, content);
  setChildren(state);
  document.title = `${main.querySelector("h1")?.textContent ?? "Panel"} · Foregone`;
  scrollTo(0, 0);
  if (filter) live.watch(filter);
}

function parseLocation() {
  const url = new URL(location.hash.slice(1), "http://panel");
  const [name = "cost", ...path] = url.pathname.split("/").filter(Boolean).map(decodeURIComponent);
  if (!Object.hasOwn(PAGES, name)) throw new Error("there is no such page");
  return { name, path, query: Object.fromEntries(url.searchParams) };
}

function showNavigation(current) {
  const renderLink = ([name, label]) => h("a", { href: buildHref([name]), "aria-current": name === current && "page" }, label);
  setChildren(navigation, Object.entries(PAGES).map(renderLink));
}

function showState(error) {
  const message = error ? `Not live: ${error.message}` : "Live";
  state.classList.toggle("lost", Boolean(error));
  if (state.textContent !== message) setChildren(state, message);
}

function renderThemeButton() {
  const button = h("button.quiet", { onclick: () => setTheme(THEMES[(THEMES.indexOf(getTheme()) + 1) % THEMES.length]) });
  const getTheme = () => localStorage.getItem("theme") ?? "auto";
  const setTheme = (theme) => {
    localStorage.setItem("theme", theme);
    document.documentElement.dataset.theme = theme;
    setChildren(button, `Theme: ${theme}`);
  };
  setTheme(getTheme());
  return button;
}
