// Helpers for the plugin's browser side. `cowfs install` joins the files of this folder into one function,
// which is given `require` and STYLE.

const { Fragment, createElement: h, useEffect, useState, useSyncExternalStore } = require("react");
const { Button, Modal, Tooltip } = require("@deepseek-ai/dsh-client-ui-primitives");

const printable = (text) =>
  text.replace(
    /(?!\t)[\p{Cc}\p{Cs}\p{Bidi_Control}]/gu,
    (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const quiet = (text) => h("span", { className: "cowfs-quiet" }, text);
const alert = (text) => text && h("p", { className: "cowfs-bad", role: "alert" }, text);
const path = (name) => h("code", null, printable(name));

function Section({ title, rows, total = rows.length }) {
  if (total === 0) return null;
  const items = rows.map((cells, index) => h("li", { key: index }, ...cells));
  const more =
    total > rows.length &&
    h("li", null, h("code", { className: "cowfs-quiet" }, `and ${total - rows.length} more`));
  return h("section", { "aria-label": title }, title && h("h3", null, title), h("ul", null, items, more));
}

const problems = (title, found) =>
  h(Section, { title, rows: found.map((each) => [path(each.path), quiet(printable(each.reason))]) });

/** `pinned` stays in view while `children` scroll. */
function Dialog({ title, action, onConfirm, onClose, pinned, children }) {
  const [isBusy, setBusy] = useState(false);
  // Each of DSH's dialogs listens for Escape on the document, so one press would close them all.
  useEffect(() => {
    const onKey = (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation();
      onClose();
    };
    window.addEventListener("keydown", onKey, true);
    return () => window.removeEventListener("keydown", onKey, true);
  }, [onClose]);
  const confirm = () => {
    setBusy(true);
    onConfirm().finally(() => setBusy(false));
  };
  const footer = h(
    Fragment,
    null,
    h(Button, { variant: "outline", autoFocus: true, onClick: onClose }, "Cancel"),
    h(Button, { variant: "primary", disabled: !onConfirm || isBusy, onClick: confirm }, action),
  );
  return h(
    Modal,
    { open: true, title, onClose, footer, closeLabel: "Close", className: "cowfs-dialog" },
    h(
      "div",
      { className: "cowfs-panel" },
      pinned,
      h("div", { className: "cowfs-panel cowfs-scrolls" }, children),
    ),
  );
}
