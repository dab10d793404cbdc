// A turn, a step, a restore, a range or a session: what it changed, and the ways to take it back.

import { call } from "./api.js";
import { Cards } from "./changes.js";
import { openCommit } from "./commit.js";
import { layoutButton } from "./diff.js";
import { fill, h } from "./dom.js";
import { gitEvents, meanwhile, refusals } from "./effects.js";
import { plural, refKind, SESSION, shownPath, title, visible, when, writers } from "./format.js";
import { openPlan } from "./plan.js";
import { amend, link, packed, recall, remember, unpacked } from "./route.js";
import { labels, offerLabels } from "./secrets.js";
import { fileTree } from "./tree.js";
import {
  badge,
  button,
  counts,
  coverageBadge,
  empty,
  failure,
  gapsNotice,
  loading,
  notice,
  outcomeBadge,
  pager,
  toolbar,
  undoneBadge,
} from "./widgets.js";

const FILES_PER_PAGE = 100;
const LONG_LABEL = 140;
const EVERYTHING = ".";

function interruption({ outcome, ended }) {
  if (outcome !== "interrupted") return null;
  const fate = ended === null ? "is taken back at the next mount or command" : "was taken back";
  const text = `The daemon stopped before it had finished. What it had done ${fate}, so it must be repeated.`;
  return notice("bad", "This restore was interrupted", h("p", {}, text));
}

export class Review {
  element = h("div.review", {}, loading());
  #head = h("header");
  #notices = h("div.notices");
  #body = h("div.changes");
  #list = h("div.cards");
  #shown = null;
  #drawn = "";
  #newestLoad = 0;

  constructor({ ref, within = EVERYTHING, page = "1", search, unfold }, place) {
    this.ref = ref;
    this.kind = refKind(ref);
    this.isSeveral = ["range", "session"].includes(this.kind);
    this.name = `${this.kind} ${visible(ref.replace(SESSION, ""))}`;
    this.paths = within === EVERYTHING ? [] : [unpacked(within)];
    this.page = Math.max(parseInt(page) || 1, 1) - 1;
    this.place = place;
    this.collapses = !unfold;
    this.ticked = new Set(recall(`ticked ${this.name}`));
    this.undoTicked = button("", () => this.#undo([...this.ticked]), { key: "f" });
    this.cards = new Cards(ref, search, (path) => this.#tickBox(path));
    this.toolbar = toolbar();
    this.#load();
  }

  // Writes send no event, so an open turn is read again each time.
  async refresh(happened) {
    if (this.#shown && (happened || this.#shown.ended === null)) await this.#load();
  }

  async #load() {
    const mine = ++this.#newestLoad;
    const window = {
      fold: true,
      fold_more: this.collapses,
      offset: this.page * FILES_PER_PAGE,
      limit: FILES_PER_PAGE,
    };
    try {
      const shown = await call("show", { ref: this.ref, paths: this.paths, ...window, ...labels() });
      if (mine !== this.#newestLoad) return;
      const before = this.#shown;
      this.#shown = shown;
      if (this.#drawn !== (this.#drawn = JSON.stringify(shown))) this.place.keep(() => this.#draw(shown));
      if (before && (before.ended === null || before.ended !== shown.ended)) this.cards.reload();
    } catch (error) {
      if (mine !== this.#newestLoad || (this.#shown && error.code === "unreachable")) return;
      this.#drawn = "";
      const again = button("Try again", () => this.#load());
      fill(this.element, failure(error, again));
    }
  }

  #draw(shown) {
    offerLabels([shown]);
    fill(this.#head, this.#heading(shown));
    fill(this.toolbar, this.#actions(shown));
    const pages = Math.ceil(shown.total / FILES_PER_PAGE);
    const paging = () =>
      pager(this.page, pages, (page) => amend({ page: page + 1 }), plural(shown.total, "path"));
    const enter = (path) => amend({ within: packed(path), page: undefined });
    const [within] = this.paths;
    const showAll = button("Show all files", () => enter(EVERYTHING));
    const cards = this.cards.update(shown.changes);
    const isEmpty = cards.length + shown.folded.length === 0;
    fill(
      this.#notices,
      interruption(shown),
      gapsNotice(shown),
      refusals(shown.refused),
      meanwhile(shown.meanwhile),
      gitEvents(shown.git),
      within && h("p.scope", {}, "Only", h("code", {}, shownPath(within)), showAll),
      paging(),
      isEmpty &&
        empty(
          "No files changed",
          `This ${this.kind} has left nothing to take back${within ? " under that path" : ""}.`,
        ),
    );
    const onlyFolded =
      !cards.length && empty("Only folded trees changed", "Pick one from the list to look inside.");
    fill(this.#list, cards, onlyFolded, paging());
    fill(this.#body, !isEmpty && [fileTree(shown.changes, cards, shown.folded, enter), this.#list]);
    fill(this.element, this.#head, this.toolbar, this.#notices, this.#body);
  }

  #heading(shown) {
    const { session, label } = shown;
    const toSession = {
      href: link({ ref: SESSION + session }),
      title: "See all of this session as one diff",
    };
    const { isSeveral } = this;
    const text = isSeveral ? `${plural(shown.turns.length, "turn")} as one diff` : title(shown);
    return [
      h(
        "p.facts",
        {},
        h("strong.kind", {}, this.name),
        session && this.kind !== "session" && h("a.badge", toSession, visible(session)),
        !shown.marked && badge(writers(shown), "person"),
        when(shown.started),
        counts(shown.counts),
        coverageBadge(shown.coverage) ?? badge("fully covered", "good"),
        outcomeBadge(shown.outcome) ?? (shown.ended === null && badge("open: updates live", "live")),
        shown.outcome !== "interrupted" && undoneBadge(shown),
      ),
      h(`h1.${this.kind}.${label.length > LONG_LABEL && !isSeveral ? "long" : ""}`, {}, text),
    ];
  }

  #undo(paths = []) {
    const what = paths.length ? `${plural(paths.length, "path")} of ${this.name}` : this.name;
    const chosen = this.isSeveral ? { refs: this.#shown.turns.toReversed() } : { ref: this.ref };
    openPlan(`Undo ${what}`, "undo", { ...chosen, paths });
  }

  #actions({ undone, outcome, turns }) {
    if (outcome === "interrupted") return [];
    const ref = this.kind === "session" ? turns[0] : this.ref.split("..")[0];
    const restore = () => openPlan(`Restore to before ${this.name}`, "restore", { ref });
    const commit = () => openCommit(this.name, { ref: this.ref, paths: [...this.ticked] }, this.#shown);
    this.#countTicks();
    return [
      button(`Undo this ${this.kind}…`, () => this.#undo(), { style: undone ? "" : "primary", key: "u" }),
      button("Restore to before it…", restore, {
        key: "r",
        title: "Also takes back everything that came later",
      }),
      this.undoTicked,
      this.kind !== "restore" && button("Commit…", commit, { key: "c" }),
      h("span.grow"),
      layoutButton(),
    ];
  }

  #countTicks() {
    const { size } = this.ticked;
    fill(this.undoTicked, size ? `Undo ${size} ticked…` : "Undo ticked files…").disabled = !size;
  }

  #tickBox(path) {
    const onchange = ({ target }) => {
      this.ticked[target.checked ? "add" : "delete"](path);
      remember(`ticked ${this.name}`, [...this.ticked]);
      this.#countTicks();
    };
    const ariaLabel = `Tick ${shownPath(path)}`;
    return h("input", { type: "checkbox", checked: this.ticked.has(path), onchange, ariaLabel });
  }
}

export function checkpointView(name) {
  const restore = () => openPlan(`Restore to checkpoint ${visible(name)}`, "restore", { ref: name });
  const element = h(
    "div.review",
    {},
    h("header", {}, h("p.facts", {}, h("strong.kind", {}, "checkpoint")), h("h1", {}, visible(name))),
    toolbar(button("Restore to here…", restore, { style: "primary", key: "r" })),
    h("p.muted", {}, "A checkpoint changes no files. Restoring first shows everything that would go back."),
  );
  return { element };
}
