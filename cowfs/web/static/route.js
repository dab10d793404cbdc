// Keeps the current view in the URL, so that Back and reloading work.

export const FILTERS = ["path", "session", "search", "grep", "since", "deleted"];
const LISTING = [...FILTERS, "before"];

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const isGiven = ([name, value]) => value !== undefined && (value !== "" || name === "owner");

// JSON escapes the bytes of a name that is not UTF-8, which percent-encoding would replace.
export const packed = (path) => JSON.stringify(path).slice(1, -1);

export function unpacked(text) {
  try {
    return JSON.parse(`"${text}"`);
  } catch {
    return text;
  }
}

export const address = (place) => `#${new URLSearchParams(Object.entries(place).filter(isGiven))}`;

const part = (keep) => Object.fromEntries(Object.entries(route()).filter(([name]) => keep(name)));

// The URL has two parts: the timeline's filters and page, and the subject of the main pane.
export const listing = () => part((name) => LISTING.includes(name));
export const subject = () => part((name) => !LISTING.includes(name));

// A link to another subject that keeps the timeline's filters and page.
export const link = (place) => address({ ...place, ...listing() });

export function go(place) {
  location.hash = link(place);
}

export function amend(changes) {
  location.hash = address({ ...route(), ...changes });
}

export const announceChange = () => dispatchEvent(new Event("workspacechange"));

// The key for state that does not belong in the URL, such as a scroll position. It lasts as long as the tab.
const slot = (name) => `${location.search} ${name}`;
export const recall = (name) => JSON.parse(sessionStorage.getItem(slot(name)));
export const remember = (name, value) => sessionStorage.setItem(slot(name), JSON.stringify(value));
