// What looks secret is hidden until it is asked for, and can be hidden again. A reload hides it all.

import { byId, fill, h } from "./dom.js";
import { announceChange } from "./route.js";
import { button, load } from "./widgets.js";

let unmasked = false;

// The parameter that asks the service for labels as they were typed.
export const labels = () => (unmasked ? { secrets: true } : {});

export function offerLabels(items) {
  if (items.some((item) => item?.masked)) byId("secrets").hidden = false;
}

export function toggleLabels() {
  unmasked = !unmasked;
  fill(byId("secrets"), unmasked ? "Hide secrets" : "Show secrets");
  announceChange();
}

// Stands in for a file's contents. `build` fetches them, and is called only once they are asked for.
export function secretCover(build, onHide) {
  const element = h("div");
  const bar = (text, label, action) =>
    h("p.placeholder", {}, text, button(label, action, { "data-id": "secret" }));
  function hide() {
    onHide?.();
    return fill(element, bar("Hidden, as the name suggests a secret.", "Show contents", show));
  }
  function show() {
    const contents = h("div");
    fill(element, bar("This may be a secret.", "Hide contents", hide), contents);
    load(contents, build);
  }
  return hide();
}
