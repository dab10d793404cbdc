// The small parts that several views share.

import { fill, h } from "./dom.js";
import { number, plural, shownPath, visible, visibleText } from "./format.js";

const PROBLEMS_SHOWN = 100;

export const button = (label, onclick, { style = "", key, ...properties } = {}) =>
  h(`button.${style}`, { type: "button", onclick, "data-key": key, ...properties }, label);

export const badge = (text, tone = "") => h(`span.badge.${tone}`, {}, text);

export const coverageBadge = (coverage) =>
  ({ partial: badge("partly covered", "warn"), none: badge("not covered", "bad") })[coverage];

export const outcomeBadge = (outcome) =>
  ({
    partial: badge("done in part", "warn"),
    interrupted: badge("interrupted: repeat it", "bad"),
    running: badge("under way", "live"),
  })[outcome];

export const undoneBadge = ({ undone, partly_undone: partly }) =>
  undone ? badge("undone") : partly && badge("partly undone", "warn");

// A toolbar stays at the top of its pane and may wrap, so anything that is scrolled into view must stop below
// its height.
export function toolbar(...controls) {
  const element = h("div.actions.toolbar", {}, controls);
  const tell = () => element.closest("main")?.style.setProperty("--toolbar", `${element.offsetHeight}px`);
  new ResizeObserver(tell).observe(element);
  return element;
}

export function counts({ added, modified, deleted }) {
  const words = `${added} added, ${modified} modified, ${deleted} deleted`;
  return h(
    "span.counts",
    { title: words },
    added > 0 && h("span.added", {}, `+${number(added)}`),
    modified > 0 && h("span.modified", {}, `~${number(modified)}`),
    deleted > 0 && h("span.deleted", {}, `−${number(deleted)}`),
    added + modified + deleted === 0 && "no changes",
  );
}

export const prose = (text) =>
  visibleText(text)
    .split("`")
    .map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const notice = (tone, heading, ...body) =>
  h(`section.notice.${tone}`, { role: tone === "bad" ? "alert" : null }, h("strong", {}, heading), body);

export const failure = (error, ...actions) =>
  notice("bad", prose(error.message), error.hint && h("p", {}, prose(error.hint)), actions);

export const empty = (heading, text) => h("div.empty", {}, h("h2", {}, heading), h("p", {}, prose(text)));

export const loading = (text = "Loading…") => h("p.loading", { role: "status" }, text);

export function problems(entries, total = entries.length) {
  const shown = entries.slice(0, PROBLEMS_SHOWN);
  return h(
    "ul.problems",
    {},
    shown.map(({ path, reason }) =>
      h("li", {}, path && h("code", {}, shownPath(path)), reason && ` ${visible(reason)}`),
    ),
    total > shown.length && h("li", {}, `and ${number(total - shown.length)} more`),
  );
}

export function gapsNotice({ coverage, gaps }) {
  if (coverage === "full") return null;
  const heading =
    coverage === "none" ? "None of this can be brought back" : "Part of this cannot be brought back";
  const describe = ({ reason, count, paths }) =>
    h(
      "div",
      {},
      `${visible(reason)} (${plural(count, "path")})`,
      problems(
        paths.map((path) => ({ path })),
        count,
      ),
    );
  return notice("warn", heading, gaps.map(describe));
}

export const unsearchedNotice = ({ unsearched = [] }) =>
  unsearched.length > 0 && notice("warn", "These could not be searched", problems(unsearched));

export function pager(page, pages, turnTo, caption = "") {
  if (pages <= 1) return null;
  const jump = ({ target }) => target.reportValidity() && turnTo(target.valueAsNumber - 1);
  const field = { type: "number", min: 1, max: pages, required: true, value: page + 1, onchange: jump };
  return h(
    "div.pager",
    {},
    button("‹", () => turnTo(page - 1), { key: "[", disabled: !page, ariaLabel: "Previous page" }),
    h("input", { ...field, ariaLabel: "Page" }),
    `of ${number(pages)}`,
    button("›", () => turnTo(page + 1), { key: "]", disabled: page + 1 >= pages, ariaLabel: "Next page" }),
    caption && h("span.muted", {}, caption),
  );
}

// Shows a slow answer in `element`, unless a later request has replaced it.
const newestRequest = new WeakMap();
export async function load(element, build, { quietly = false } = {}) {
  const request = Symbol();
  newestRequest.set(element, request);
  if (!quietly) fill(element, loading());
  let content;
  try {
    content = await build();
  } catch (error) {
    content = failure(
      error,
      button("Try again", () => load(element, build)),
    );
  }
  if (newestRequest.get(element) === request) fill(element, content);
}

export function openDialog(heading, style = "") {
  const body = h("div.dialog-body", { tabIndex: -1, autofocus: true });
  const footer = h("footer");
  const head = h("h2", {}, heading);
  const element = h(
    `dialog.${style}`,
    { ariaLabel: heading, onclose: () => element.remove() },
    head,
    body,
    footer,
  );
  document.body.append(element);
  element.showModal();
  return { element, head, body, footer, close: () => element.close() };
}
