// The history, newest first: turns, the steps of the chosen one, restores and checkpoints.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { refKind, title, visible, when } from "./format.js";
import { go, link, route } from "./route.js";
import { badge, button, counts, coverageBadge, empty, failure } from "./widgets.js";

const TURNS_PER_PAGE = 40;

function entry(style, place, mark, label, ...facts) {
  const now = route();
  const chosen = Object.entries(place).every(([name, value]) => now[name] === `${value}`);
  return h(
    `a.entry.${style}`,
    { href: link(place), "data-id": link(place), ariaCurrent: chosen ? "true" : null },
    h("span.mark", {}, mark),
    h("span.label", {}, label),
    h("span.facts", {}, facts),
  );
}

const work = (item, style, ...facts) =>
  entry(
    `${style}.${item.undone ? "undone" : ""}`,
    { ref: item.id },
    `${item.id}`,
    title(item),
    facts,
    when(item.started),
    item.counts && counts(item.counts),
    coverageBadge(item.coverage),
    item.ended === null && badge("open", "live"),
    item.undone && badge("undone"),
  );

function turnEntries(turn, steps) {
  const who = turn.marked ? badge(visible(turn.session)) : badge("by hand", "person");
  const worthListing = steps.length > 1 || steps.some((step) => step.label && step.label !== turn.label);
  return [
    work(turn, turn.marked ? "turn" : "unmarked", who),
    worthListing && steps.map((step) => work(step, "step")),
  ];
}

function restoreEntry({ ref, action, label, time, undone }) {
  const facts = [badge(ref), when(time), undone && badge("taken back")];
  return entry(
    `restore.${undone ? "undone" : ""}`,
    { ref },
    action === "redo" ? "↷" : "↶",
    visible(label),
    facts,
  );
}

const checkpointEntry = ({ name, time }) =>
  entry("checkpoint", { checkpoint: name }, "⚑", visible(name), badge("checkpoint", "good"), when(time));

function entries(log, chosen, before) {
  const oldest = log.more ? log.turns.at(-1).id : 0;
  const onThisPage = ({ after_turn: turn }) => turn >= oldest && turn < (before ?? Infinity);
  const placed = [
    ...log.turns.map((turn) => [turn.id, 0, turnEntries(turn, turn.id === chosen?.id ? chosen.steps : [])]),
    ...log.restores.map((restore) => [restore.after_turn, restore.time, restoreEntry(restore)]),
    ...log.checkpoints
      .filter(onThisPage)
      .map((point) => [point.after_turn, point.time, checkpointEntry(point)]),
  ];
  return placed.sort((a, b) => b[0] - a[0] || b[1] - a[1]).map(([, , elements]) => elements);
}

async function chosenTurn() {
  const { ref } = route();
  if (!/^\d/.test(ref ?? "") || refKind(ref) === "restore") return null;
  const id = parseInt(ref);
  const { turns } = await call("log", { before: id + 1, n: 1, steps: true });
  return turns.find((turn) => turn.id === id) ?? null;
}

export class Timeline {
  filter = { session: "", path: "" };
  pageStarts = [];
  #sessions = new Set();
  #drawn = "";
  #newestRefresh = 0;
  #list = h("nav.entries", { ariaLabel: "Timeline" });
  #paging = h("div.pager");
  #suggestions = h("datalist", { id: "sessions" });

  constructor(onFilter) {
    const field = (name, placeholder) => {
      const onchange = ({ target }) => {
        this.filter[name] = target.value.trim();
        this.pageStarts = [];
        onFilter();
      };
      const clearing = (event) => event.target.value || onchange(event);
      return h("input", { type: "search", placeholder, ariaLabel: placeholder, onchange, oninput: clearing });
    };
    const [path, session] = [field("path", "Filter by path"), field("session", "Session")];
    path.dataset.key = "/";
    session.setAttribute("list", "sessions");
    const filters = h("div.filters", {}, path, session, this.#suggestions);
    this.element = h("div.timeline", {}, filters, this.#list, this.#paging);
  }

  // Gives the page of the log and the chosen turn, or null if it failed or a later refresh overtook it.
  async refresh() {
    const mine = ++this.#newestRefresh;
    const { session, path } = this.filter;
    const before = this.pageStarts.at(-1);
    try {
      const query = { n: TURNS_PER_PAGE, before, session: session || null, paths: path ? [path] : [] };
      const [log, chosen] = await Promise.all([call("log", query), chosenTurn()]);
      if (mine !== this.#newestRefresh) return null;
      const state = JSON.stringify([log, chosen, query, location.hash]);
      if (state !== this.#drawn) this.#draw(log, chosen, before);
      this.#drawn = state;
      return { log, chosen };
    } catch (error) {
      if (mine === this.#newestRefresh && error.code !== "unreachable") {
        this.#drawn = "";
        fill(this.#list, failure(error));
      }
      return null;
    }
  }

  get filtered() {
    return Boolean(this.filter.session || this.filter.path);
  }

  #draw(log, chosen, before) {
    const none = this.filtered && !log.turns.length;
    fill(
      this.#list,
      none
        ? empty("No turn matches", "Give a session's whole name, or a path from the top of the workspace.")
        : entries(log, chosen, before),
    );
    for (const { session } of log.turns) {
      if (!session || this.#sessions.has(session)) continue;
      this.#sessions.add(session);
      this.#suggestions.append(h("option", { value: session }));
    }
    this.#paging.hidden = !log.more && !before;
    this.#drawPaging(log);
  }

  #drawPaging(log) {
    const turnTo = (starts) => {
      this.pageStarts = starts;
      this.#list.scrollTop = 0;
      this.refresh();
    };
    const jump = ({ target }) => {
      if (!target.reportValidity() || !target.value) return;
      turnTo([target.valueAsNumber + 1]);
      go({ ref: target.valueAsNumber });
    };
    const starts = this.pageStarts;
    if (!this.#paging.firstChild) {
      fill(
        this.#paging,
        h("span"),
        h("input", { type: "number", min: 1, placeholder: "Turn", ariaLabel: "Go to turn", onchange: jump }),
        h("span"),
      );
    }
    const older = () => turnTo([...starts, log.turns.at(-1).id]);
    fill(
      this.#paging.firstChild,
      button("‹ Newer", () => turnTo(starts.slice(0, -1)), { key: "K", disabled: !starts.length }),
    );
    fill(this.#paging.lastChild, button("Older ›", older, { key: "J", disabled: !log.more }));
  }
}
