// The cards of a page of changes. Their diffs load as they near the screen.

import { call } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { diffBody, fileCard, typeOrModeChange } from "./file.js";
import { size } from "./format.js";
import { reviewedControls } from "./reviewed.js";
import { link, packed } from "./route.js";
import { secretCover } from "./secrets.js";
import { isImage, openViewer, picture } from "./viewer.js";
import { button, failure } from "./widgets.js";

const DIFFS_PER_REQUEST = 10;

const hasContents = (type) => ["file", "symlink"].includes(type);

function versions(ref, change) {
  const wasReadable = hasContents(change.old_type ?? change.type);
  const side = (version, bytes, path, after) => ({ version, bytes, source: { ref, path, after } });
  return [
    wasReadable &&
      side("Before", change.old_size, change.replaced ? change.path : (change.from ?? change.path), false),
    hasContents(change.type) && side("After", change.new_size, change.path, true),
  ].filter((found) => found && found.bytes !== undefined);
}

function pictures(sides, change) {
  const { path } = change;
  if (change.type !== "file" || change.old_type) return null;
  if (!sides.length || !sides.every(({ bytes }) => isImage(path, bytes))) return null;
  const figures = sides.map((side) => picture(side.source, `${side.version}, ${size(side.bytes)}`));
  return h("div", {}, typeOrModeChange(change), h("div.pictures", {}, figures));
}

// A name may have belonged to other files at other times, so the link says when this file had it.
function historyLink(ref, { path, kind, type, old_type: oldType }) {
  if ((type !== "file" && oldType !== "file") || `${ref}`.startsWith("fork:")) return null;
  const side = kind === "deleted" || type !== "file" ? "before" : "after";
  const href = link({ file: packed(path), of: ref, side });
  return h("a.button.quiet", { href, title: "Every version, and who wrote each line" }, "History");
}

export class Cards {
  #cards = new Map();
  #waiting = [];
  #observer = new IntersectionObserver((seen) => this.#onNear(seen), {
    root: byId("main"),
    rootMargin: "600px",
  });

  // `controls` makes what a card offers beyond its contents: `tickBox` and `hunkAction`.
  constructor(ref, search, controls) {
    Object.assign(this, { ref, search, controls });
  }

  // A file that is listed again keeps its card's contents until newer ones are there, so that nothing jumps.
  update(changes, isOpen) {
    const old = this.#cards;
    this.isOpen = isOpen;
    this.#cards = new Map(changes.map((change) => [change.path, this.#card(change, old.get(change.path))]));
    this.#watch([...this.#cards.values()].filter((card) => card.isDiffed && !card.drawn));
    return [...this.#cards.values()].map(({ element }) => element);
  }

  reload() {
    const cards = [...this.#cards.values()];
    this.#watch(cards.filter((card) => card.isDiffed));
    for (const card of cards) if (card.revealed) this.#fetchInto([card], true);
  }

  #card(change, earlier) {
    const state = JSON.stringify([change, this.isOpen]);
    if (earlier?.state === state) return earlier;
    const sides = versions(this.ref, change);
    const images = pictures(sides, change);
    const hasText = [change.type, change.old_type].some(hasContents) && !images;
    const card = { change, state, isDiffed: hasText && !change.secret };
    const isKept = hasText && earlier?.change.secret === change.secret && earlier?.hasText;
    // Keep the same object, because the buttons of a revealed secret file refer to it.
    const kept = isKept ? Object.assign(earlier, card, { drawn: "" }) : this.#withBody(card, images, hasText);
    const open = (side) => () => openViewer(side.source, { ...side, secret: change.secret });
    const actions = [
      sides.map((side) => button(side.version, open(side), { style: "quiet" })),
      historyLink(this.ref, change),
      !this.isOpen && reviewedControls(this.ref, change),
    ];
    kept.element = fileCard(change, change.kind, {
      lead: this.controls.tickBox(change.path),
      actions,
      body: kept.body,
    });
    return kept;
  }

  #withBody(card, images, hasText) {
    Object.assign(card, { hasText, body: h("div.file-body") });
    const reveal = async () => {
      if (images) return images;
      Object.assign(card, { revealed: h("div"), drawn: "" });
      await this.#fetchInto([card], true);
      return card.revealed;
    };
    if (card.isDiffed) fill(card.body, h("p.loading"));
    else if (card.change.secret && (hasText || images))
      fill(
        card.body,
        secretCover(reveal, () => (card.revealed = null)),
      );
    else fill(card.body, images ?? diffBody(card.change));
    return card;
  }

  #watch(cards) {
    this.#observer.disconnect();
    const all = [...this.#cards.values()];
    this.#waiting = all.filter((card) => cards.includes(card) || this.#waiting.includes(card));
    for (const { element } of this.#waiting) this.#observer.observe(element);
  }

  #onNear(seen) {
    for (const { target, isIntersecting } of seen) {
      const start = this.#waiting.findIndex(({ element }) => element === target);
      if (isIntersecting && start >= 0)
        this.#fetchInto(this.#waiting.splice(start, DIFFS_PER_REQUEST), false);
    }
  }

  async #fetchInto(cards, secrets) {
    const request = Symbol();
    for (const card of cards) card.request = request;
    const draw = (card, state, build) => {
      const target = secrets ? card.revealed : card.body;
      if (target && card.request === request && card.drawn !== (card.drawn = state)) fill(target, build());
    };
    try {
      const files = await this.#fetch(cards, secrets);
      for (const card of cards) {
        const file = files.get(card.change.path);
        const hunkAction = (hunk) => this.controls.hunkAction(card.change, hunk);
        const options = { search: this.search, hunkAction };
        draw(card, JSON.stringify([file]), () => diffBody(card.change, file, options));
      }
    } catch (error) {
      const again = () => button("Try again", () => this.#fetchInto(cards, secrets));
      for (const card of cards) draw(card, error.message, () => failure(error, again()));
    }
  }

  async #fetch(cards, secrets) {
    const paths = cards.map(({ change }) => change.path);
    const files = new Map();
    for (let offset = 0; offset !== null && paths.some((path) => !files.has(path));) {
      const page = await call("diff", { ref: this.ref, paths, secrets, offset, limit: DIFFS_PER_REQUEST });
      for (const file of page.files) files.set(file.path, file);
      offset = page.next;
    }
    return files;
  }
}
