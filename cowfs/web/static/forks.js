// The workspace's forks: list them, read one's changes, compare two, and adopt or discard one.

import { call } from "./api.js";
import { Cards } from "./changes.js";
import { layoutButton } from "./diff.js";
import { fill, h } from "./dom.js";
import { gitEvents } from "./effects.js";
import { plural, shownPath, size, visible, when } from "./format.js";
import { openPlan } from "./plan.js";
import { amend, announceChange, go, link, packed, unpacked } from "./route.js";
import { fileTree } from "./tree.js";
import {
  badge,
  button,
  counts,
  empty,
  failure,
  loading,
  notice,
  openDialog,
  pager,
  problems,
  toolbar,
} from "./widgets.js";

const FILES_PER_PAGE = 100;
const HOW_TO_START = "`cowfs run --fork NAME -- COMMAND` runs a command in a copy of the workspace.";

function confirmDiscard(name) {
  const { body, footer, close } = openDialog(`Discard fork ${visible(name)}`);
  async function discard() {
    fill(footer);
    try {
      await call("discard", { names: [name] });
      close();
      go({ view: "forks" });
    } catch (error) {
      fill(body, failure(error));
      fill(footer, button("Close", close));
    }
    announceChange();
  }
  const warning = h("p", {}, "Whatever has not been adopted is lost. This cannot be undone.");
  fill(body, notice("warn", "Delete this fork for good?", warning));
  fill(footer, button("Cancel", close), button("Discard", discard, { style: "danger" }));
}

function forkList(forks, chosen) {
  return forks.map(({ name, changes, in_use: isInUse }) => {
    const href = link({ view: "forks", fork: name });
    return h(
      "a.entry.session",
      { href, "data-id": href, ariaCurrent: name === chosen ? "true" : null },
      h("span.label", {}, visible(name)),
      isInUse && badge("running", "live"),
      changes !== undefined && badge(plural(changes, "change")),
    );
  });
}

function comparer(forks, name, against) {
  const others = forks.filter((fork) => fork.name !== name);
  const option = (value, text) => h("option", { value, selected: value === against }, text);
  const onchange = ({ target }) => go({ view: "forks", fork: name, against: target.value });
  return (
    others.length > 0 &&
    h(
      "select",
      { ariaLabel: "Compare with", "data-id": "against", onchange },
      option("", "Compare with its base"),
      others.map((fork) => option(fork.name, `Compare with ${visible(fork.name)}`)),
    )
  );
}

function heading(fork, shown, against) {
  const facts = h(
    "p.facts",
    {},
    h("strong.kind", {}, "fork"),
    when(fork.created),
    badge(`of ${visible(fork.parent ?? fork.base)}`),
    badge(size(fork.size)),
    counts(shown.counts),
  );
  const name = against ? `From ${visible(against)} to ${visible(fork.name)}` : visible(fork.name);
  return h("header", {}, facts, h("h1", {}, name));
}

const unknownBase = ({ reason, count, paths }) =>
  notice(
    "warn",
    visible(reason),
    problems(
      paths.map((path) => ({ path })),
      count,
    ),
  );

export function forksView({ fork: name, against = "", within, unfold, page: asked = "1" }) {
  const element = h("div.review", {}, loading());
  const side = h("nav.entries", { ariaLabel: "Forks" });
  const page = Math.max(parseInt(asked) || 1, 1) - 1;
  const ref = against ? `fork:${against}..fork:${name}` : `fork:${name}`;
  const paths = within ? [unpacked(within)] : [];
  const cards = new Cards(ref, undefined, { tickBox: () => null, hunkAction: () => null });
  let drawn = "";

  function contents(forks, fork, shown) {
    const enter = (path) => amend({ within: path && packed(path), page: undefined });
    const turnTo = (chosen) => amend({ page: chosen + 1 });
    const adopt = () => openPlan(`Adopt fork ${visible(name)}`, "adopt", { name });
    const showAll = button("Show all files", () => enter(undefined));
    const files = cards.update(shown.changes, true);
    return [
      heading(fork, shown, against),
      toolbar(
        button("Adopt…", adopt, { style: "primary" }),
        button("Discard…", () => confirmDiscard(name)),
        comparer(forks, name, against),
        h("span.grow"),
        layoutButton(),
      ),
      h(
        "div.notices",
        {},
        shown.gaps.map(unknownBase),
        gitEvents(shown.git),
        paths.length > 0 && h("p.scope", {}, "Only", h("code", {}, shownPath(paths[0])), showAll),
        pager(page, Math.ceil(shown.total / FILES_PER_PAGE), turnTo, plural(shown.total, "path")),
      ),
      files.length + shown.folded.length > 0
        ? h("div.changes", {}, fileTree(shown.changes, files, shown.folded, enter), h("div.cards", {}, files))
        : empty("No files differ", against ? "The two forks are alike." : "This fork has changed nothing."),
    ];
  }

  async function refresh() {
    let fork;
    try {
      const { forks } = await call("forks");
      fork = forks.find((each) => each.name === name);
      fill(side, forkList(forks, name));
      if (!forks.length) return fill(element, empty("No forks", HOW_TO_START));
      if (!fork) return side.isConnected && location.replace(link({ view: "forks", fork: forks[0].name }));
      const window = { fold: !unfold, offset: page * FILES_PER_PAGE, limit: FILES_PER_PAGE };
      const shown = await call("show", { ref, paths, ...window });
      if (drawn !== (drawn = JSON.stringify([forks, shown]))) fill(element, contents(forks, fork, shown));
      // A command may rewrite a file without changing its size, which the listing would not show.
      else if (!fork.in_use) return;
      cards.reload();
    } catch (error) {
      drawn = "";
      fill(element, failure(error, fork && button("Discard…", () => confirmDiscard(name))));
    }
  }

  return { element, side, refresh };
}
