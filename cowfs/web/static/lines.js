// The lines of one version of a file, each beside the step that wrote it. They are loaded a page at a time.

import { call } from "./api.js";
import { fitLineNumbers, tokens } from "./diff.js";
import { fill, h } from "./dom.js";
import { placeholder } from "./file.js";
import { refKind, title, visible, when } from "./format.js";
import { address, packed, recall, remember } from "./route.js";
import { button, failure } from "./widgets.js";

// As many as the server sends for one request.
const LINES_PER_PAGE = 500;
// The scroll position is kept relative to a group of rows, since measuring every row would be slow.
const LINES_PER_GROUP = 50;

export const isByHand = ({ ref, session }) => !session && refKind(ref) !== "restore";

// Links to a step without the timeline's filters, which might hide that step.
export const toStep = (ref, path) => address({ ref, within: packed(path) });

function blameRow(line, isFirstOfRun, version) {
  const origin = () =>
    line.ref === null
      ? h("span.muted", {}, visible(line.why ?? "Older than the history"))
      : h(
          "a",
          {
            href: toStep(line.ref, line.path ?? version.path),
            "data-id": `origin ${line.number}`,
            title: `${title({ id: line.ref, ...line })}\n${when(line.time)}`,
          },
          h("b", {}, line.ref),
          isByHand(line) ? "by hand" : title({ id: line.ref, ...line }),
        );
  const toOrigin = line.ref !== null && { href: toStep(line.ref, line.path ?? version.path), tabIndex: -1 };
  const isNew = version.after && line.ref !== null && line.ref === version.ref;
  return h(
    `tr.${isFirstOfRun ? "first" : ""}`,
    { "data-line": line.number },
    h("td.origin", {}, isFirstOfRun && origin()),
    h("td.line-number", {}, toOrigin ? h("a", toOrigin, line.number) : line.number),
    h(`td.code.${isNew ? "plus" : ""}`, {}, tokens(line.tokens)),
  );
}

// The first line of each run of changed lines, numbered as in the new version.
function changeStarts(hunks) {
  const starts = [];
  for (const { lines } of hunks) {
    let last = (lines.find((line) => line.new)?.new ?? 1) - 1;
    lines.forEach((line, index) => {
      if (line.sign !== " " && (lines[index - 1]?.sign ?? " ") === " ") starts.push(last + 1);
      last = line.new ?? last;
    });
  }
  return starts;
}

export class BlamedLines {
  #element = h("div");
  #trouble = h("div");
  #table = h("table.diff.blame");
  #columns = h(
    "colgroup",
    {},
    ["origin", "narrow", ""].map((width) => h(`col.${width}`)),
  );
  #earlier = button("Show earlier lines", () => this.#extend(-1, 0), { style: "more" });
  #later = button("Show more lines", () => this.#extend(0, 1), { style: "more" });
  // The displayed version, with its request, its number of lines and the rows of its loaded pages.
  #shown = null;
  #current = 0;
  #storageKey;

  constructor(name) {
    this.#storageKey = `lines ${name}`;
    const jump = ({ target }) =>
      target.value && target.reportValidity() && this.#try(() => this.#goTo(target.valueAsNumber));
    const onkeydown = (event) => void (event.key === "Enter" && jump(event));
    const field = { type: "number", min: 1, placeholder: "Line", ariaLabel: "Go to line", "data-key": "g" };
    this.controls = h(
      "div.pager",
      { hidden: true },
      h("input", { ...field, onkeydown }),
      button("Previous change", () => this.#try(() => this.#goToChange(-1)), { key: "," }),
      button("Next change", () => this.#try(() => this.#goToChange(1)), { key: "." }),
    );
  }

  forget() {
    this.#shown = null;
    this.controls.hidden = true;
  }

  // Loads the same pages as were last displayed, so that the reader's place is among them.
  async show(version, options) {
    const { path, ref, after } = version;
    const shown = { version, options, request: { path, ref, after, ...options }, pages: new Map() };
    this.#shown = shown;
    await this.#loadPages(shown, ...(recall(this.#storageKey) ?? [0, 0]));
    if (shown !== this.#shown) return this.#element;
    this.controls.hidden = !shown.total;
    return shown.total ? this.#element : placeholder("The file was empty then.");
  }

  async #loadPage(shown, index) {
    if (shown.pages.has(index)) return;
    const { lines, total } = await call("blame", { ...shown.request, offset: index * LINES_PER_PAGE });
    const rows = lines.map((line, at) => blameRow(line, line.ref !== lines[at - 1]?.ref, shown.version));
    const groups = [];
    for (let at = 0; at < rows.length; at += LINES_PER_GROUP)
      groups.push(
        h("tbody", { "data-place": `line ${lines[at].number}` }, rows.slice(at, at + LINES_PER_GROUP)),
      );
    shown.pages.set(index, groups);
    shown.total = total;
  }

  async #loadPages(shown, from, to) {
    await this.#loadPage(shown, from);
    const final = Math.max(Math.ceil(shown.total / LINES_PER_PAGE) - 1, 0);
    const [first, last] = [Math.min(from, final), Math.min(to, final)];
    const groups = [];
    for (let index = first; index <= last; index++) {
      await this.#loadPage(shown, index);
      if (shown !== this.#shown) return;
      groups.push(shown.pages.get(index));
    }
    shown.range = [first, last];
    this.#earlier.hidden = first === 0;
    this.#later.hidden = last === final;
    fill(fitLineNumbers(this.#table, shown.total), this.#columns, groups);
    fill(this.#element, this.#earlier, this.#table, this.#later, this.#trouble);
  }

  async #try(action) {
    if (!this.#shown?.range) return;
    try {
      await action();
      fill(this.#trouble);
    } catch (error) {
      fill(this.#trouble, failure(error)).scrollIntoView({ block: "nearest" });
    }
  }

  #choosePages(first, last) {
    remember(this.#storageKey, [first, last]);
    return this.#loadPages(this.#shown, first, last);
  }

  #extend(before, after) {
    return this.#try(() => this.#choosePages(this.#shown.range[0] + before, this.#shown.range[1] + after));
  }

  async #goTo(asked) {
    const { total, range } = this.#shown;
    const line = (this.#current = Math.min(asked, total));
    const page = Math.floor((line - 1) / LINES_PER_PAGE);
    if (page < range[0] || page > range[1]) await this.#choosePages(page, page);
    this.#table.querySelector(".current")?.classList.remove("current");
    const row = this.#table.querySelector(`[data-line="${line}"]`);
    row?.classList.add("current");
    row?.scrollIntoView({ block: "center" });
  }

  // Goes round the changes that made the displayed version.
  async #goToChange(step) {
    const shown = this.#shown;
    const { path, ref, after } = shown.version;
    if (ref === null || !after) return;
    shown.diff ??= await call("diff", { ref, paths: [path], ...shown.options });
    const starts = changeStarts(shown.diff.files.find((file) => file.path === path)?.hunks ?? []);
    if (step < 0) starts.reverse();
    const line =
      starts.find((start) => (Math.min(start, shown.total) - this.#current) * step > 0) ?? starts[0];
    if (line && shown === this.#shown) await this.#goTo(line);
  }
}
