// A page of a turn's changes: the tree, and the cards, whose diffs load as they near the screen.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { diffBody, fileCard, placeholder, sizes } from "./file.js";
import { size, visible } from "./format.js";
import { isImage, openViewer, picture, secretCover } from "./viewer.js";
import { button, counts, load } from "./widgets.js";

const DIFFS_PER_REQUEST = 10;
const LARGEST_DIFFED = 4 << 20;
const LETTERS = { added: "A", modified: "M", deleted: "D", renamed: "R", metadata: "m" };

function versions(ref, change) {
  if (change.type !== "file") return [];
  return [
    {
      version: "Before",
      bytes: change.old_size,
      source: { ref, path: change.from ?? change.path, after: false },
    },
    { version: "After", bytes: change.new_size, source: { ref, path: change.path, after: true } },
  ].filter(({ bytes }) => bytes !== undefined);
}

async function fetchDiffs(ref, changes, secrets) {
  const paths = changes.map(({ path }) => path);
  const files = new Map();
  for (let offset = 0; offset !== null && paths.some((path) => !files.has(path));) {
    const page = await call("diff", { ref, paths, secrets, offset, limit: DIFFS_PER_REQUEST });
    for (const file of page.files) files.set(file.path, file);
    offset = page.next;
  }
  return files;
}

// What stands in for a diff, where there is none to fetch.
function standIn(ref, change) {
  const sides = versions(ref, change);
  if (sides.length && sides.every(({ bytes }) => isImage(change.path, bytes))) {
    return h(
      "div.pictures",
      {},
      sides.map((side) => picture(side.source, `${side.version}, ${size(side.bytes)}`)),
    );
  }
  if (sides.some(({ bytes }) => bytes > LARGEST_DIFFED)) {
    return placeholder(`Too large to compare here: ${sizes(change)}. Before and After open it by the page.`);
  }
  return null;
}

function loadWhenNear(ref, waiting) {
  const observer = new IntersectionObserver(
    (seen) => {
      for (const { target, isIntersecting } of seen) {
        const start = waiting.findIndex(({ body }) => body === target);
        if (!isIntersecting || start < 0) continue;
        const batch = waiting.splice(start, DIFFS_PER_REQUEST);
        let request = null;
        const files = () =>
          (request ??= fetchDiffs(
            ref,
            batch.map(({ change }) => change),
            false,
          ).finally(() => (request = null)));
        for (const { body, change } of batch) {
          observer.unobserve(body);
          load(body, async () => diffBody(change, (await files()).get(change.path)));
        }
      }
    },
    { root: document.getElementById("main"), rootMargin: "600px" },
  );
  for (const { body } of waiting) observer.observe(body);
}

export function changeCards(ref, changes, tickBox) {
  const waiting = [];
  const cards = changes.map((change) => {
    const body = h("div.file-body");
    const instead = standIn(ref, change);
    const reveal = () =>
      load(
        body,
        async () => instead ?? diffBody(change, (await fetchDiffs(ref, [change], true)).get(change.path)),
      );
    if (change.type === "directory" || change.type === "special") fill(body, diffBody(change));
    else if (change.secret) fill(body, secretCover(reveal));
    else if (instead) fill(body, instead);
    else waiting.push({ body: fill(body, h("p.loading")), change });
    const open = (side) => () => openViewer(side.source, { ...side, secret: change.secret });
    const actions = versions(ref, change).map((side) => button(side.version, open(side), { style: "quiet" }));
    return fileCard(change, change.kind, { lead: tickBox(change.path), actions, body });
  });
  loadWhenNear(ref, waiting);
  return cards;
}

export function focusCard(card) {
  card.focus({ preventScroll: true });
  card.scrollIntoView({ block: "start" });
}

function nest(changes, cards) {
  const root = { children: new Map() };
  changes.forEach((change, index) => {
    let node = root;
    for (const name of change.path.split("/")) {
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
  const label = [
    h("span.name", {}, visible(name), (children.size > 0 || change.type === "directory") && "/"),
    letter,
  ];
  if (!children.size)
    return button(label, () => focusCard(card), { style: "leaf", title: visible(change.path) });
  return h("details", { open: true }, h("summary", {}, label), h("div.twig", {}, [...children].map(branch)));
}

export function fileTree(changes, cards, folded, unfold) {
  const fold = (tree) =>
    button([h("span.name", {}, `${visible(tree.path)}/`), counts(tree.counts)], () => unfold(tree.path), {
      style: "leaf",
      title: "Folded. Click to look inside.",
    });
  return h(
    "nav.tree",
    { ariaLabel: "Changed files" },
    [...nest(changes, cards).children].map(branch),
    folded.length > 0 && [h("h3", {}, "Folded"), folded.map(fold)],
  );
}
