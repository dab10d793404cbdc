// A turn, a step, a restore, a range or a session: what it changed, and the ways to take it back.

import { call } from "./api.js";
import { Cards } from "./changes.js";
import { openCommit } from "./commit.js";
import { layoutButton } from "./diff.js";
import { fill, h } from "./dom.js";
import { gitEvents, meanwhile, refusals } from "./effects.js";
import { pathPatterns } from "./filters.js";
import { plural, refKind, SESSION, shownPath, title, visible, when, writers } from "./format.js";
import { openPlan } from "./plan.js";
import { amend, link, packed, recall, remember, unpacked } from "./route.js";
import { labels, offerLabels } from "./secrets.js";
import { pathsAtStake, stakesNotice } from "./stakes.js";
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
  unsearchedNotice,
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

  constructor({ ref, within, path, page = "1", search, unfold }, place) {
    this.ref = ref;
    this.kind = refKind(ref);
    this.isSeveral = ["range", "session"].includes(this.kind);
    this.name = `${this.kind} ${visible(ref.replace(SESSION, ""))}`;
    // `within` is a path that the reader picked, which takes the place of the timeline's filters.
    this.scope = within === EVERYTHING ? "" : unpacked(within ?? path ?? "");
    this.paths = !this.scope ? [] : within ? [this.scope] : pathPatterns(this.scope);
    this.search = within ? undefined : search;
    this.page = Math.max(parseInt(page) || 1, 1) - 1;
    this.place = place;
    this.collapses = !unfold && Boolean(within || !path);
    this.ticked = new Set(recall(`ticked ${this.name}`));
    const undoTicked = () => this.#undo([...this.ticked], () => this.#clearTicks());
    this.undoTicked = button("", undoTicked, { key: "f" });
    this.cards = new Cards(ref, search, {
      tickBox: (path) => this.#tickBox(path),
      hunkAction: (change, hunk) => this.#hunkButton(change, hunk),
    });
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
      fold: !this.search,
      fold_more: this.collapses && !this.search,
      offset: this.page * FILES_PER_PAGE,
      limit: FILES_PER_PAGE,
    };
    try {
      const shown = await this.#show({ ...window, ...labels() });
      if (!this.search) shown.changes = await this.#withStakesFirst(shown);
      if (mine !== this.#newestLoad) return;
      const before = this.#shown;
      this.#shown = shown;
      if (this.#drawn !== (this.#drawn = JSON.stringify(shown))) this.place.keep(() => this.#draw(shown));
      // Undoing or redoing a single hunk changes nothing in the list of files.
      const mayHaveChanged = before?.ended === null || before?.partly_undone || shown.partly_undone;
      if (before && (mayHaveChanged || before.ended !== shown.ended)) this.cards.reload();
    } catch (error) {
      if (mine !== this.#newestLoad || (this.#shown && error.code === "unreachable")) return;
      this.#drawn = "";
      const again = button("Try again", () => this.#load());
      fill(this.element, failure(error, again));
    }
  }

  #show(params) {
    return call("show", { ref: this.ref, paths: this.paths, search: this.search, ...params });
  }

  // The files at stake may be in a folded tree, or on a later page.
  async #withStakesFirst(shown) {
    const paths = pathsAtStake(shown);
    const byPath = new Map(shown.changes.map((change) => [change.path, change]));
    const missing = paths.filter((path) => !byPath.has(path));
    if (missing.length) {
      const { changes } = await this.#show({ paths: missing, only_copies: false, limit: FILES_PER_PAGE });
      for (const change of changes) byPath.set(change.path, change);
    }
    const ordered = new Set([...paths, ...shown.changes.map(({ path }) => path)]);
    return [...ordered].map((path) => byPath.get(path)).filter(Boolean);
  }

  #draw(shown) {
    offerLabels([shown]);
    fill(this.#head, this.#heading(shown));
    fill(this.toolbar, this.#actions(shown));
    const pages = Math.ceil(shown.total / FILES_PER_PAGE);
    const paging = () =>
      pager(this.page, pages, (page) => amend({ page: page + 1 }), plural(shown.total, "path"));
    const enter = (path) => amend({ within: packed(path), page: undefined });
    const { scope, search } = this;
    const showAll = button("Show all files", () => enter(EVERYTHING));
    const cards = this.cards.update(shown.changes, shown.ended === null);
    const isEmpty = cards.length + shown.folded.length === 0;
    fill(
      this.#notices,
      interruption(shown),
      !search && stakesNotice(shown, () => this.#bringBack()),
      gapsNotice(shown),
      unsearchedNotice(shown),
      refusals(shown.refused),
      meanwhile(shown.meanwhile),
      gitEvents(shown.git),
      (scope || search) &&
        h(
          "p.scope",
          {},
          "Only",
          scope && h("code", {}, shownPath(scope)),
          search && [" files that gained or lost", h("code", {}, visible(search))],
          showAll,
        ),
      paging(),
      isEmpty && this.#nothing(),
    );
    const onlyFolded =
      !cards.length && empty("All changes are in collapsed folders", "Pick one from the list to look inside.");
    fill(this.#list, cards, onlyFolded, paging());
    fill(this.#body, !isEmpty && [fileTree(shown.changes, cards, shown.folded, enter), this.#list]);
    fill(this.element, this.#head, this.toolbar, this.#notices, this.#body);
  }

  #nothing() {
    if (this.search)
      return empty("No file matches", "One step may have added the text, and a later one removed it.");
    const where = this.scope ? " under that path" : "";
    return empty("No files changed", `This ${this.kind} has left nothing to take back${where}.`);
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

  #undo(paths = [], onApplied = null) {
    const what = paths.length ? `${plural(paths.length, "path")} of ${this.name}` : this.name;
    const chosen = this.isSeveral ? { refs: this.#shown.turns.toReversed() } : { ref: this.ref };
    openPlan(`Undo ${what}`, "undo", { ...chosen, paths }, onApplied);
  }

  // Runs `use` on the whole of what is displayed, of which `#shown` has only a page.
  async #withEverything(params, use) {
    try {
      use(await this.#show(params));
    } catch (error) {
      this.#notices.prepend(failure(error));
    }
  }

  #bringBack() {
    this.#withEverything({}, ({ only_copies: copies }) =>
      this.#undo(copies.filter(({ kind }) => kind === "deleted").map(({ path }) => path)),
    );
  }

  #hunkButton({ path, kind, old_type: oldType, replaced, type, undone }, hunk) {
    if (!["turn", "step"].includes(this.kind) || undone) return null;
    // The one hunk of an added, deleted or replaced file stands for the whole change.
    const isWhole = ["added", "deleted"].includes(kind) || oldType || replaced || type !== "file";
    const params = { ref: this.ref, paths: [path], ...(!isWhole && { hunk: [hunk] }) };
    const undo = () => openPlan(`Undo hunk ${hunk} of ${shownPath(path)}`, "undo", params);
    return button("Undo hunk…", undo, { style: "quiet" });
  }

  // Commits the ticked files among those that the filters display, or all of those if none is ticked.
  #commit() {
    const open = (paths) => openCommit(this.name, { ref: this.ref, paths }, this.#shown);
    if (!this.scope && !this.search) return open([...this.ticked]);
    this.#withEverything({ only_copies: false }, ({ changes }) => {
      const displayed = changes.map(({ path }) => path);
      const ticked = displayed.filter((path) => this.ticked.has(path));
      if (displayed.length) open(ticked.length ? ticked : displayed);
    });
  }

  #actions({ undone, outcome, turns, counts: changed }) {
    if (outcome === "interrupted") return [];
    const ref = this.kind === "session" ? turns[0] : this.ref.split("..")[0];
    const restore = () => openPlan(`Restore to before ${this.name}`, "restore", { ref });
    const hasNoFiles = changed.added + changed.modified + changed.deleted === 0;
    this.#countTicks();
    return [
      button(`Undo this ${this.kind}…`, () => this.#undo(), { style: undone ? "" : "primary", key: "u" }),
      button("Restore to before it…", restore, {
        key: "r",
        title: "Also takes back everything that came later",
      }),
      this.undoTicked,
      this.kind !== "restore" && button("Commit…", () => this.#commit(), { key: "c", disabled: hasNoFiles }),
      h("span.grow"),
      layoutButton(),
    ];
  }

  #countTicks() {
    const { size } = this.ticked;
    fill(this.undoTicked, size ? `Undo ${size} ticked…` : "Undo ticked files…").disabled = !size;
  }

  #clearTicks() {
    this.ticked.clear();
    remember(`ticked ${this.name}`, []);
    for (const box of this.#list.querySelectorAll("input.tick")) box.checked = false;
    this.#countTicks();
  }

  #tickBox(path) {
    const onchange = ({ target }) => {
      this.ticked[target.checked ? "add" : "delete"](path);
      remember(`ticked ${this.name}`, [...this.ticked]);
      this.#countTicks();
    };
    const ariaLabel = `Tick ${shownPath(path)}`;
    return h("input.tick", { type: "checkbox", checked: this.ticked.has(path), onchange, ariaLabel });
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
