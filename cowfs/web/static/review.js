// One turn, step or restore: what it changed, and the ways to take it back.

import { call } from "./api.js";
import { changeCards, fileTree } from "./changes.js";
import { layoutButton } from "./diff.js";
import { fill, h } from "./dom.js";
import { plural, refKind, title, visible, when } from "./format.js";
import { openPlan } from "./plan.js";
import { badge, button, counts, coverageBadge, empty, gapsNotice, load, notice, pager } from "./widgets.js";

const FILES_PER_PAGE = 100;
const LONG_LABEL = 140;

function heading(shown, kind) {
  return [
    h(
      "p.facts",
      {},
      h("strong.kind", {}, `${kind} ${shown.id}`),
      shown.session && badge(visible(shown.session)),
      when(shown.started),
      counts(shown.counts),
      coverageBadge(shown.coverage) ?? badge("fully covered", "good"),
      shown.ended === null && badge("open", "live"),
      shown.undone && badge("undone"),
    ),
    h(`h1.${kind}.${shown.label.length > LONG_LABEL ? "long" : ""}`, {}, title(shown)),
  ];
}

function actions(ref, kind, undone, undoTicked) {
  const undo = () => openPlan(`Undo ${kind} ${ref}`, "undo", { ref });
  const restore = () => openPlan(`Restore to before ${kind} ${ref}`, "restore", { ref });
  return h(
    "div.actions",
    {},
    button(`Undo this ${kind}…`, undo, { style: undone ? "" : "primary", key: "u" }),
    button("Restore to before it…", restore, {
      key: "r",
      title: "Also takes back everything that came later",
    }),
    undoTicked,
    h("span.grow"),
    layoutButton(),
  );
}

function ticks(ref) {
  const ticked = new Set();
  const undo = () =>
    openPlan(`Undo ${plural(ticked.size, "path")} of ${refKind(ref)} ${ref}`, "undo", {
      ref,
      paths: [...ticked],
    });
  const undoTicked = button("Undo ticked files…", undo, { key: "f", disabled: true });
  function box(path) {
    const onchange = ({ target }) => {
      ticked[target.checked ? "add" : "delete"](path);
      undoTicked.disabled = !ticked.size;
      fill(undoTicked, ticked.size ? `Undo ${ticked.size} ticked…` : "Undo ticked files…");
    };
    return h("input", {
      type: "checkbox",
      checked: ticked.has(path),
      onchange,
      ariaLabel: `Tick ${visible(path)}`,
    });
  }
  return { box, undoTicked };
}

export function reviewView(ref, pathFilter) {
  const kind = refKind(ref);
  const { box, undoTicked } = ticks(ref);
  const element = h("div.review");
  const outdated = h("div");
  let place = { within: pathFilter, page: 0 };
  let shown = null;

  function draw(moved = {}) {
    const { within, page } = (place = { ...place, ...moved });
    const paths = within ? [within] : [];
    return load(element, async () => {
      shown = await call("show", {
        ref,
        paths,
        fold: true,
        offset: page * FILES_PER_PAGE,
        limit: FILES_PER_PAGE,
      });
      const cards = changeCards(ref, shown.changes, box);
      const pages = Math.ceil(shown.total / FILES_PER_PAGE);
      const paging = () => pager(page, pages, (page) => draw({ page }), plural(shown.total, "path"));
      const enter = (path) => draw({ within: path, page: 0 });
      const tree = fileTree(shown.changes, cards, shown.folded, enter);
      const onlyFolded =
        !cards.length && empty("Only folded trees changed", "Pick one on the left to look inside.");
      return [
        heading(shown, kind),
        actions(ref, kind, shown.undone, undoTicked),
        fill(outdated),
        gapsNotice(shown),
        within &&
          h(
            "p.scope",
            {},
            "Only",
            h("code", {}, visible(within)),
            button("Show all files", () => enter("")),
          ),
        paging(),
        cards.length + shown.folded.length
          ? h("div.changes", {}, tree, h("div.cards", {}, cards, onlyFolded, paging()))
          : empty(
              "No files changed",
              `This ${kind} has left nothing to take back${within ? " under that path" : ""}.`,
            ),
      ];
    });
  }

  // Redrawing under the reader would lose their place, so a turn that has moved on only says so.
  function compare(turn) {
    const now = [turn, ...(turn?.steps ?? [])].find((entry) => `${entry?.id}` === ref);
    if (!shown || !now?.counts || outdated.firstChild) return;
    const state = ({ ended, undone, counts }) => JSON.stringify([ended, undone, place.within || counts]);
    if (state(now) === state(shown)) return;
    if (!shown.total) draw();
    else
      fill(
        outdated,
        notice(
          "info",
          `This ${kind} has changed since you opened it.`,
          button("Refresh", () => draw()),
        ),
      );
  }

  draw();
  return { element, compare };
}

export function checkpointView(name) {
  const restore = () => openPlan(`Restore to checkpoint ${visible(name)}`, "restore", { ref: name });
  const element = h(
    "div.review",
    {},
    h("p.facts", {}, h("strong.kind", {}, "checkpoint")),
    h("h1", {}, visible(name)),
    h("div.actions", {}, button("Restore to here…", restore, { style: "primary", key: "r" })),
    h("p.muted", {}, "A checkpoint changes no files. Restoring first shows everything that would go back."),
  );
  return { element };
}
