// The history, newest first: turns, the steps of the chosen one, restores, checkpoints and unmounted spans.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { Filters, logFilter } from "./filters.js";
import { rangeOf, refKind, SESSION, title, visible, when, writers } from "./format.js";
import { Place } from "./place.js";
import { sinceLastReview } from "./reviewed.js";
import { address, amend, FILTERS, go, link, listing, recall, remember, route } from "./route.js";
import { labels, offerLabels } from "./secrets.js";
import {
  badge,
  button,
  counts,
  coverageBadge,
  empty,
  failure,
  outcomeBadge,
  undoneBadge,
  unsearchedNotice,
} from "./widgets.js";

const TURNS_PER_PAGE = 40;

function entry(style, place, mark, label, ...facts) {
  const now = route();
  const chosen = Object.entries(place).every(([name, value]) => now[name] === `${value}`);
  const name = address(place);
  return h(
    `a.entry.${style}`,
    { href: link(place), "data-id": name, "data-place": name, ariaCurrent: chosen ? "true" : null },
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
    undoneBadge(item),
  );

// The turn at which a shift-click's range starts: the displayed turn, or the one from which the displayed
// range was made.
let anchor = null;

function chooseRange(event, id) {
  const { ref = "" } = route();
  if (!event.shiftKey || !/^\d/.test(ref)) return;
  event.preventDefault();
  if (!rangeOf(ref)?.includes(anchor)) anchor = parseInt(ref);
  go({ ref: id === anchor ? id : `${Math.min(id, anchor)}..${Math.max(id, anchor)}` });
}

function isAmong(turn, ref) {
  const [first, last] = rangeOf(ref) ?? [];
  return (first <= turn.id && turn.id <= last) || ref === SESSION + turn.session;
}

function turnEntries(turn, steps) {
  const who = turn.marked ? badge(visible(turn.session)) : badge(writers(turn), "person");
  const worthListing = steps.length > 1 || steps.some((step) => step.label && step.label !== turn.label);
  const element = work(turn, turn.marked ? "turn" : "unmarked", who);
  element.classList.toggle("among", isAmong(turn, route().ref ?? ""));
  element.onclick = (event) => chooseRange(event, turn.id);
  return [element, worthListing && steps.map((step) => work(step, "step"))];
}

function restoreEntry(restore) {
  const { ref, action, label, time, undone, outcome } = restore;
  const interrupted = outcome === "interrupted";
  const facts = [
    badge(ref),
    when(time),
    outcomeBadge(outcome),
    undone && !interrupted && badge("taken back"),
  ];
  return entry(
    `restore.${undone || interrupted ? "undone" : ""}`,
    { ref },
    action === "redo" ? "↷" : "↶",
    visible(label),
    facts,
  );
}

const checkpointEntry = ({ name, time }) =>
  entry("checkpoint", { checkpoint: name }, "⚑", visible(name), badge("checkpoint", "good"), when(time));

const unmountedEntry = ({ from, to }) =>
  h(
    "p.unmounted",
    { title: "Nothing that changed in this time was recorded." },
    to === null ? `Not mounted since ${when(from)}` : `Not mounted, ${when(from)} to ${when(to)}`,
  );

function entries(log, chosen, before) {
  const oldest = log.more ? log.turns.at(-1).id : 0;
  const onThisPage = ({ after_turn: turn }) => turn >= oldest && turn < (before ?? Infinity);
  const placed = [
    ...log.turns.map((turn) => [turn.id, 0, turnEntries(turn, turn.id === chosen?.id ? chosen.steps : [])]),
    ...log.restores.map((restore) => [restore.after_turn, restore.time, restoreEntry(restore)]),
    ...log.checkpoints
      .filter(onThisPage)
      .map((point) => [point.after_turn, point.time, checkpointEntry(point)]),
    ...log.unmounted.filter(onThisPage).map((span) => [span.after_turn, span.from, unmountedEntry(span)]),
  ];
  return placed.sort((a, b) => b[0] - a[0] || b[1] - a[1]).map(([, , elements]) => elements);
}

const turnOf = (ref = "") => (["turn", "step"].includes(refKind(ref)) && parseInt(ref)) || null;

// Whether any of a restore, a range or a session is listed.
const isIn = (log, ref) =>
  log.restores.some((restore) => restore.ref === ref) || log.turns.some((turn) => isAmong(turn, ref));

async function turnAmong(query, id) {
  const { turns } = await call("log", { ...query, before: id + 1, n: 1, steps: true });
  return turns.find((turn) => turn.id === id) ?? null;
}

export class Timeline {
  #filters = new Filters();
  #entries = h("div");
  #list = h("nav.entries", { ariaLabel: "Timeline" }, this.#entries);
  #place = new Place(this.#list);
  #hint = h("div.timeline-hint");
  #paging = h("div.pager", { hidden: true });
  #listed = null;
  #known = {};
  #newestRefresh = 0;
  element = h("div.timeline", {}, this.#filters.element, this.#list, this.#hint, this.#paging);

  constructor() {
    // A key press marks its entry before the redraw. So forget the last drawn URL, or going Back to it would
    // not redraw.
    addEventListener("hashchange", () => (this.#known = { ...this.#known, hash: null }));
  }

  get filtered() {
    return FILTERS.some((name) => route()[name]);
  }

  // Returns null if the request failed or a later refresh overtook it. `excluded` in the result means that
  // the filter rules out the displayed subject.
  async refresh(happened) {
    const mine = ++this.#newestRefresh;
    this.#filters.showAddress();
    const { search, before, ref } = route();
    const filter = { ...logFilter(), ...labels() };
    const query = { ...filter, n: TURNS_PER_PAGE, before: parseInt(before) || undefined };
    const id = turnOf(ref);
    const known = this.#known;
    // Note the URL now: it may change before the answer comes, with its `hashchange` event arriving only
    // afterwards.
    const { hash } = location;
    // A search reads the whole history, so it is not repeated while nothing happens.
    if (search && !happened && known.hash === hash) return { log: known.log };
    try {
      const [log, chosen] = await Promise.all([call("log", query), id && turnAmong(filter, id)]);
      if (mine !== this.#newestRefresh || hash !== location.hash) return null;
      const state = JSON.stringify([log, chosen]);
      this.#known = { log, state, hash };
      if (state !== known.state || hash !== known.hash) this.#draw(log, chosen, query.before);
      const isListed = id ? chosen : !ref || log.more || before || isIn(log, ref);
      const changed = state !== known.state && hash === known.hash;
      return { log, changed, excluded: this.filtered && !isListed };
    } catch (error) {
      if (mine === this.#newestRefresh && error.code !== "unreachable") {
        this.#known = {};
        fill(this.#entries, failure(error));
      }
      return null;
    }
  }

  #draw(log, chosen, before) {
    const none = this.filtered && !log.turns.length && !log.restores.length;
    const advice = "Give a session's whole name, part of a file's name, or changed text in its exact case.";
    const expired = log.expired?.[0];
    const nothing = () =>
      expired
        ? empty("Its history has expired", `The last change was in ${expired.ref}, which retention evicted.`)
        : empty(log.unsearched?.length ? "No match in the other files" : "No turn matches", advice);
    this.#place.keep(() =>
      fill(this.#entries, unsearchedNotice(log), none ? nothing() : entries(log, chosen, before)),
    );
    if (this.#listed !== (this.#listed = address(listing())))
      this.#place.follow(`timeline ${this.#listed}`, this.#entries);
    this.#filters.suggestSessions(log.turns);
    offerLabels([...log.turns, ...log.restores, ...(chosen?.steps ?? [])]);
    const { session } = route();
    fill(
      this.#hint,
      !this.filtered && !before && sinceLastReview(log),
      log.turns.length > 1 &&
        (session
          ? h("a", { href: link({ ref: SESSION + session }) }, "See this session as one diff")
          : "Shift-click a turn for a range as one diff"),
    );
    this.#paging.hidden = !log.more && !before;
    this.#drawPaging(log, before);
  }

  #drawPaging(log, before) {
    const jump = ({ target }) => {
      if (!target.reportValidity() || !target.value) return;
      location.hash = address({ ref: target.valueAsNumber, before: target.valueAsNumber + 1 });
    };
    if (!this.#paging.firstChild) {
      fill(
        this.#paging,
        h("span"),
        h("input", { type: "number", min: 1, placeholder: "Turn", ariaLabel: "Go to turn", onchange: jump }),
        h("span"),
      );
    }
    // The log is paged in one direction, so each page notes the one that led to it.
    const note = (start) => `newer than ${address({ ...listing(), before: start })}`;
    const older = () => {
      remember(note(log.turns.at(-1).id), before ?? null);
      amend({ before: log.turns.at(-1).id });
    };
    const newer = () => amend({ before: recall(note(before)) ?? undefined });
    fill(this.#paging.firstChild, button("‹ Newer", newer, { key: "K", disabled: !before }));
    fill(this.#paging.lastChild, button("Older ›", older, { key: "J", disabled: !log.more }));
  }
}
