// What is on show lives in the address, so that Back and reloading work.

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const link = (place) => `#${new URLSearchParams(place)}`;

export function go(place) {
  location.hash = link(place);
}

export const announceChange = () => dispatchEvent(new Event("workspacechange"));
