// What restores overwrote or removed: view it, download it, bring it back or erase it.

import { call, isAnswerLost } from "./api.js";
import { fill, h } from "./dom.js";
import { plural, shellWord, shownPath, size, visible, when } from "./format.js";
import { openPlan } from "./plan.js";
import { address, amend, announceChange, link } from "./route.js";
import { downloadLink, openViewer } from "./viewer.js";
import {
  badge,
  button,
  empty,
  failure,
  load,
  loading,
  notice,
  openDialog,
  pager,
  problems,
  prose,
  toolbar,
} from "./widgets.js";

const ENTRIES_PER_PAGE = 100;
const IDS_PER_REQUEST = 10000;

const sessionName = (session) => (session ? visible(session) : "Outside any session");

// What an undo had put back may be older than the whole history.
const writer = ({ session, put_back: wasPutBack }) =>
  session ? visible(session) : wasPutBack ? "Put back by an undo" : "Edits by hand";

function purgeFailure(error) {
  const text = "The answer was lost. The quarantine, or `cowfs quarantine list`, shows what is left.";
  return [
    isAnswerLost(error) && notice("warn", "The entries may have been erased", h("p", {}, prose(text))),
    failure(error),
  ];
}

function keptNotice(kept) {
  const release = ({ checkpoint, fork }) =>
    fork ? `cowfs discard ${shellWord(fork)}` : `cowfs checkpoint --delete ${shellWord(checkpoint)}`;
  const owner = ({ checkpoint, fork }) => `${fork ? "fork" : "checkpoint"} “${visible(fork || checkpoint)}”`;
  return [...Map.groupBy(kept, release)].map(([command, entries]) =>
    notice(
      "warn",
      `Not erased: the ${owner(entries[0])} needs ${plural(entries.length, "entry", "entries")}`,
      problems(entries),
      h("p", {}, "To release it, run ", h("code", {}, command), " and purge again."),
    ),
  );
}

async function erase(entries) {
  const replies = [];
  for (let start = 0; start < entries.length; start += IDS_PER_REQUEST) {
    const ids = entries.slice(start, start + IDS_PER_REQUEST).map(({ id }) => id);
    replies.push(await call("purge", { ids }));
  }
  const purged = replies.reduce((sum, reply) => sum + reply.purged, 0);
  const kept = replies.flatMap((reply) => reply.kept);
  const isKept = new Set(kept.map(({ path }) => path));
  const holders = replies.flatMap((reply) => reply.holders).filter(({ path }) => !isKept.has(path));
  return [
    purged > 0 && notice("good", `Erased ${plural(purged, "entry", "entries")}`),
    keptNotice(kept),
    holders.length > 0 && notice("info", "The same bytes stay in the store", problems(holders)),
  ];
}

// Only the entries listed in the question are erased, whatever has reached the quarantine since.
function confirmPurge(list) {
  const { body, footer, close } = openDialog("Purge from quarantine");
  fill(footer, button("Cancel", close));
  load(body, async () => {
    const entries = await list();
    const confirm = async () => {
      fill(body, loading("Erasing…"));
      fill(footer);
      fill(body, await erase(entries).catch(purgeFailure));
      fill(footer, button("Close", close, { style: "primary" })).firstChild.focus();
      announceChange();
    };
    const amount = plural(entries.length, "entry", "entries");
    const bytes = size(entries.reduce((sum, entry) => sum + entry.size, 0));
    fill(footer, button("Cancel", close), button(`Erase ${amount}`, confirm, { style: "danger" }));
    const warning = h("p", {}, "This cannot be undone, and Redo will no longer bring them back.");
    return [notice("warn", `Erase ${amount} (${bytes}) for good?`, warning), problems(entries)];
  });
}

function row(entry) {
  const { id, path, type, secret } = entry;
  const source = { id, path };
  const view = () => openViewer(source, { bytes: entry.size, secret, version: "in quarantine" });
  const bringBack = () => openPlan(`Bring back ${shownPath(path)}`, "quarantine.restore", { id });
  return h(
    "tr",
    { "data-place": id },
    h("td.path", {}, shownPath(path), " ", type !== "file" && badge(type), secret && badge("secret", "warn")),
    h("td", {}, size(entry.size)),
    h("td", {}, writer(entry)),
    h(
      "td",
      {},
      h("a", { href: address({ ref: entry.restore }), title: entry.restore }, visible(entry.label)),
      ` at ${when(entry.time)}`,
    ),
    h(
      "td",
      {},
      h(
        "div.row-actions",
        {},
        ["file", "symlink"].includes(type) && [button("View", view), downloadLink(source)],
        button("Bring back…", bringBack),
        button("Purge…", () => confirmPurge(() => [entry])),
      ),
    ),
  );
}

function sessionList(sessions, chosen) {
  const item = (session, label, count) => {
    const href = link({ view: "quarantine", owner: session });
    const properties = { href, "data-id": href, ariaCurrent: session === chosen ? "true" : null };
    return h(
      "a.entry.session",
      properties,
      h("span.label", {}, label),
      badge(plural(count, "entry", "entries")),
    );
  };
  const total = Object.values(sessions).reduce((sum, count) => sum + count, 0);
  return [
    item(undefined, "All sessions", total),
    Object.entries(sessions).map(([session, count]) => item(session, sessionName(session), count)),
  ];
}

export function quarantineView({ owner: session, page: asked = "1" }) {
  const element = h("div.review");
  const side = h("nav.entries", { ariaLabel: "Sessions" });
  const page = Math.max(parseInt(asked) || 1, 1) - 1;
  let drawn = "";

  function contents({ entries, total }) {
    const everything = async () => (await call("quarantine.list", { session, limit: total })).entries;
    const turnTo = (chosen) => amend({ page: chosen + 1 });
    const head = h(
      "tr",
      {},
      ["Path", "Size", "Session", "Displaced by", ""].map((name) => h("th", {}, name)),
    );
    return [
      h("h1", {}, session === undefined ? "Quarantine" : `Quarantine: ${sessionName(session)}`),
      toolbar(
        h("span.grow.muted", {}, "Whatever an undo or restore overwrote or removed is kept here."),
        total > 0 &&
          button(`Purge ${session === undefined ? "all" : "this session"}…`, () => confirmPurge(everything)),
      ),
      pager(page, Math.ceil(total / ENTRIES_PER_PAGE), turnTo, plural(total, "entry", "entries")),
      total
        ? h("table.listing", {}, h("thead", {}, head), h("tbody", {}, entries.map(row)))
        : empty("The quarantine is empty", "Files arrive here when an undo or restore displaces them."),
    ];
  }

  async function refresh() {
    try {
      const listing = await call("quarantine.list", {
        session,
        offset: page * ENTRIES_PER_PAGE,
        limit: ENTRIES_PER_PAGE,
      });
      if (page && !listing.entries.length)
        return location.replace(link({ view: "quarantine", owner: session }));
      if (drawn === (drawn = JSON.stringify(listing))) return;
      fill(side, sessionList(listing.sessions, session));
      fill(element, contents(listing));
    } catch (error) {
      drawn = "";
      fill(element, failure(error));
    }
  }

  return { element: fill(element, loading()), side, refresh };
}
