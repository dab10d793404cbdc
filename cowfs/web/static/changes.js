// The cards of a page of changes. Their diffs load as they near the screen.

import { call } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { diffBody, fileCard } from "./file.js";
import { size } from "./format.js";
import { link, packed } from "./route.js";
import { secretCover } from "./secrets.js";
import { isImage, openViewer, picture } from "./viewer.js";
import { button, failure } from "./widgets.js";

const DIFFS_PER_REQUEST = 10;

function versions(ref, change) {
  if (change.type !== "file") return [];
  const side = (version, bytes, path, after) => ({ version, bytes, source: { ref, path, after } });
  return [
    side("Before", change.old_size, change.replaced ? change.path : (change.from ?? change.path), false),
    side("After", change.new_size, change.path, true),
  ].filter((found) => found.bytes !== undefined);
}

function pictures(sides, path) {
  if (!sides.length || !sides.every(({ bytes }) => isImage(path, bytes))) return null;
  const figures = sides.map((side) => picture(side.source, `${side.version}, ${size(side.bytes)}`));
  return h("div.pictures", {}, figures);
}

export class Cards {
  #cards = new Map();
  #waiting = [];
  #observer = new IntersectionObserver((seen) => this.#onNear(seen), {
    root: byId("main"),
    rootMargin: "600px",
  });

  constructor(ref, search, tickBox) {
    Object.assign(this, { ref, search, tickBox });
  }

  // A file that is listed again keeps its card's contents until newer ones are there, so that nothing jumps.
  update(changes) {
    const old = this.#cards;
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
    const state = JSON.stringify(change);
    if (earlier?.state === state) return earlier;
    const sides = versions(this.ref, change);
    const images = pictures(sides, change.path);
    const hasText = ["file", "symlink"].includes(change.type) && !images;
    const card = { change, state, isDiffed: hasText && !change.secret };
    const isKept = hasText && earlier?.change.secret === change.secret && earlier?.hasText;
    // Keep the same object, because the buttons of a revealed secret file refer to it.
    const kept = isKept ? Object.assign(earlier, card, { drawn: "" }) : this.#withBody(card, images, hasText);
    const open = (side) => () => openViewer(side.source, { ...side, secret: change.secret });
    const history = {
      href: link({ file: packed(change.path) }),
      title: "Every version, and who wrote each line",
    };
    const actions = [
      sides.map((side) => button(side.version, open(side), { style: "quiet" })),
      change.type === "file" && h("a.button.quiet", history, "History"),
    ];
    kept.element = fileCard(change, change.kind, {
      lead: this.tickBox(change.path),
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
        draw(card, JSON.stringify([file]), () => diffBody(card.change, file, this.search));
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
