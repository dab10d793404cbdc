// The marks on the files that the person has reviewed, and the links to what has changed since.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { shownPath } from "./format.js";
import { address, announceChange, packed } from "./route.js";
import { button, failure, openDialog } from "./widgets.js";

export function reviewedControls(ref, { path, reviewed, since_review: since }) {
  async function onchange({ target }) {
    try {
      await call("review", { ref, path, reviewed: target.checked });
      announceChange();
    } catch (error) {
      target.checked = !target.checked;
      const { body, footer, close } = openDialog("The mark was not saved");
      fill(body, failure(error));
      fill(footer, button("Close", close));
    }
  }
  const name = `Reviewed ${shownPath(path)}`;
  const box = h("input", { type: "checkbox", checked: reviewed, onchange, ariaLabel: name, "data-id": name });
  const href = address({ ref: since, within: packed(path) });
  return [
    since && since !== ref && h("a.button.quiet", { href }, "Since my review"),
    h("label.reviewed", {}, box, "Reviewed"),
  ];
}

export function sinceLastReview({ reviewed_through: through, turns }) {
  const newest = turns[0]?.id;
  const href = address({ ref: `${through + 1}..${newest}` });
  return through > 0 && newest > through && h("a", { href }, "See all changes since my last review");
}
