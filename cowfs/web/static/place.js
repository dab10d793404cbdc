// Keeps the reader's scroll position in a pane, as an item and its distance from the top. A pixel offset
// would not do, because diffs load late and new turns arrive above.

import { recall, remember } from "./route.js";

export class Place {
  #name = null;
  #wanted = null;
  #settled = {};

  constructor(pane) {
    this.pane = pane;
    this.resizes = new ResizeObserver(() => this.#return());
    pane.addEventListener("scroll", () => this.#onScroll(), { passive: true });
  }

  // Returns to where the reader last was under `name`, and stays there as `content` loads or is redrawn.
  follow(name, content) {
    this.#name = `place ${name}`;
    this.#wanted = recall(this.#name);
    this.resizes.disconnect();
    if (content) this.resizes.observe(content);
    this.pane.scrollTop = 0;
    this.#return();
  }

  // Keeps the position across a redraw, even one that leaves the content's height unchanged.
  keep(redraw) {
    this.#onScroll();
    redraw();
    this.#return();
  }

  #items = () => [...this.pane.querySelectorAll("[data-place]")];

  #offsetOf = (item) => item.getBoundingClientRect().top - this.pane.getBoundingClientRect().top;

  // Skips items that are still loading, because they will grow and push the others away.
  #itemBeingRead() {
    const covered = parseFloat(getComputedStyle(this.pane).scrollPaddingTop) || 0;
    const isInView = (item) =>
      this.#offsetOf(item) + item.offsetHeight > covered && this.#offsetOf(item) < this.pane.clientHeight;
    const inView = this.#items().filter(isInView);
    return inView.find((item) => !item.querySelector(".loading")) ?? inView[0];
  }

  #return() {
    const item = this.#wanted && this.#items().find(({ dataset }) => dataset.place === this.#wanted.item);
    if (item) {
      if (item.offsetHeight < -this.#wanted.offset) item.querySelector(".more:not([hidden])")?.click();
      this.pane.scrollTop += this.#offsetOf(item) - this.#wanted.offset;
    }
    this.#settled = { top: this.pane.scrollTop, height: this.pane.scrollHeight };
  }

  #onScroll() {
    const { scrollTop: top, scrollHeight: height, isConnected } = this.pane;
    // Content that shrinks also scrolls the pane, and so does `#return`. Neither is the reader's doing.
    const shrank = height < this.#settled.height && top + this.pane.clientHeight >= height - 1;
    if (!isConnected || shrank || top === this.#settled.top) return;
    const item = top > 0 && this.#itemBeingRead();
    this.#wanted = item ? { item: item.dataset.place, offset: this.#offsetOf(item) } : null;
    this.#settled = { top, height };
    remember(this.#name, this.#wanted);
  }
}
