// The list of a page's files, as a tree that leads to their cards.

import { h } from "./dom.js";
import { focusCard } from "./file.js";
import { number, shownPath } from "./format.js";
import { amend } from "./route.js";
import { button, counts } from "./widgets.js";

const COLLAPSED_LISTED = 50;
const LETTERS = { added: "A", modified: "M", deleted: "D", renamed: "R", metadata: "m" };

function nest(changes, cards) {
  const root = { children: new Map() };
  changes.forEach((change, index) => {
    let node = root;
    for (const name of shownPath(change.path).split(/(?<!^)\//)) {
      if (!node.children.has(name)) node.children.set(name, { children: new Map() });
      node = node.children.get(name);
    }
    Object.assign(node, { change, card: cards[index] });
  });
  return root;
}

function branch([name, node]) {
  const { children, change, card } = node;
  if (!change && children.size === 1) {
    const [[childName, child]] = children;
    if (child.children.size) return branch([`${name}/${childName}`, child]);
  }
  const letter = change && h(`span.letter.${change.kind}`, { title: change.kind }, LETTERS[change.kind]);
  const label = [h("span.name", {}, name, (children.size > 0 || change.type === "directory") && "/"), letter];
  if (!children.size)
    return button(label, () => focusCard(card), { style: "leaf", title: shownPath(change.path) });
  return h("details", { open: true }, h("summary", {}, label), h("div.twig", {}, [...children].map(branch)));
}

export function fileTree(changes, cards, folded, expand) {
  const collapsedRow = (tree) =>
    button(
      [h("span.name", {}, shownPath(tree.path), !tree.is_file && "/"), counts(tree.counts)],
      () => expand(tree.path),
      {
        style: "leaf.folded",
        title: "Collapsed. Click to look inside.",
      },
    );
  const rest = folded.length - COLLAPSED_LISTED;
  const expandRest = button(`and ${number(rest)} more: unfold`, () => amend({ unfold: 1 }), {
    style: "leaf.muted",
  });
  return h(
    "nav.tree",
    { ariaLabel: "Changed files" },
    [...nest(changes, cards).children].map(branch),
    folded.length > 0 && [
      h("h3", {}, "Folded"),
      folded.slice(0, COLLAPSED_LISTED).map(collapsedRow),
      rest > 0 && expandRest,
    ],
  );
}
