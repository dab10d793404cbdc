// The filter fields above the timeline. Their values are kept in the URL.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { shownPath, typedPath } from "./format.js";
import { amend, packed, route, unpacked } from "./route.js";

const asTyped = { toField: (value) => value, toAddress: (text) => text };
const trimmed = { ...asTyped, toAddress: (text) => text.trim() };
const FIELDS = {
  search: { placeholder: "Search changed text", key: "S", ...asTyped },
  path: {
    placeholder: "Filter by path",
    key: "/",
    toField: (value) => shownPath(unpacked(value)),
    toAddress: (text) => packed(typedPath(text.trim())),
  },
  session: { placeholder: "Session", ...trimmed },
  grep: { placeholder: "Prompt, command", ...trimmed },
  since: { placeholder: "Since: 2h", ...trimmed },
};

// What the service is asked for when a person types `text`: that path or glob and, for a bare name, any
// path that holds it in either letter case.
export function pathPatterns(text) {
  if (/[*?/]|^\.{1,2}$/.test(text)) return [text];
  const eitherCase = (letter) => {
    const forms = new Set(
      [letter, letter.toLowerCase(), letter.toUpperCase()].filter((form) => form.length === 1),
    );
    return forms.size > 1 || letter === "[" ? `[${[...forms].join("")}]` : letter;
  };
  return [text, `*${[...text].map(eitherCase).join("")}*`];
}

// The parameters of `log` for the filters in the URL.
export function logFilter() {
  const { session, path, search, grep, since, deleted } = route();
  return {
    session,
    search,
    grep,
    since,
    deleted: deleted && true,
    paths: path ? pathPatterns(unpacked(path)) : [],
  };
}

const choose = (filter) => amend({ ...filter, before: undefined, within: undefined, page: undefined });

export class Filters {
  #inputs = new Map();
  #applied = {};
  #deleted = h("input", {
    type: "checkbox",
    onchange: ({ target }) => choose({ deleted: target.checked ? 1 : "" }),
  });
  #sessions = new Set();
  #lists = { path: h("datalist", { id: "paths" }), session: h("datalist", { id: "sessions" }) };

  constructor() {
    for (const name of Object.keys(FIELDS)) this.#inputs.set(name, this.#field(name));
    this.#inputs.get("path").onfocus = () => this.#suggestPaths();
    const deleted = h("label", {}, this.#deleted, "Only turns that deleted files");
    this.element = h("div.filters", {}, [...this.#inputs.values()], deleted, Object.values(this.#lists));
  }

  #field(name) {
    const { placeholder, key, toAddress } = FIELDS[name];
    const apply = () => {
      const value = toAddress(input.value);
      if (value === (route()[name] ?? "")) return;
      choose({ [name]: value });
    };
    const oninput = ({ inputType }) => (!input.value || inputType === "insertReplacementText") && apply();
    // Firefox does not always follow Enter with a change event.
    const onkeydown = (event) => void (event.key === "Enter" && !event.isComposing && apply());
    const properties = { type: "search", placeholder, ariaLabel: placeholder, "data-key": key };
    const input = h("input", { ...properties, onchange: apply, oninput, onkeydown });
    if (this.#lists[name]) input.setAttribute("list", this.#lists[name].id);
    return input;
  }

  async #suggestPaths() {
    const { paths } = await call("paths").catch(() => ({ paths: [] }));
    fill(
      this.#lists.path,
      paths.map((path) => h("option", { value: shownPath(path) })),
    );
  }

  suggestSessions(turns) {
    for (const { session } of turns) {
      if (!session || this.#sessions.has(session)) continue;
      this.#sessions.add(session);
      this.#lists.session.append(h("option", { value: session }));
    }
  }

  // Updates the fields from the URL after Back or a reload, except for one that is being typed in.
  showAddress() {
    this.#deleted.checked = Boolean(route().deleted);
    for (const [name, input] of this.#inputs) {
      const value = route()[name] ?? "";
      if (value !== this.#applied[name] && value !== FIELDS[name].toAddress(input.value))
        input.value = FIELDS[name].toField(value);
      this.#applied[name] = value;
    }
  }
}
