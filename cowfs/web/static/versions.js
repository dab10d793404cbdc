// One file's own history: a slider through its versions, and beside each line the step that wrote it.

import { call } from "./api.js";
import { tokens } from "./diff.js";
import { fill, h } from "./dom.js";
import { placeholder } from "./file.js";
import { number, plural, refKind, shownPath, size, title, visible, when } from "./format.js";
import { address, packed, route } from "./route.js";
import { labels, offerLabels, secretCover } from "./secrets.js";
import { isImage, openViewer, picture } from "./viewer.js";
import { badge, button, empty, load, prose, toolbar } from "./widgets.js";

const SLIDE_MILLISECONDS = 120;

const nameOf = ({ ref, after }) => (ref === null ? "now" : `${after ? "" : "before "}${ref}`);

const isByHand = ({ ref, session }) => !session && refKind(ref) !== "restore";

// Links to a step without the timeline's filters, which might hide that step.
const toStep = (ref, path) => address({ ref, within: packed(path) });

function blameRow(line, isFirstOfRun, version) {
  const origin = () =>
    line.ref === null
      ? h("span.muted", {}, visible(line.why ?? "Older than the history"))
      : h(
          "a",
          {
            href: toStep(line.ref, line.path ?? version.path),
            title: `${title({ id: line.ref, ...line })}\n${when(line.time)}`,
          },
          h("b", {}, line.ref),
          isByHand(line) ? "by hand" : title({ id: line.ref, ...line }),
        );
  const toOrigin = line.ref !== null && { href: toStep(line.ref, line.path ?? version.path), tabIndex: -1 };
  const isNew = version.after && line.ref !== null && line.ref === version.ref;
  return h(
    `tr.${isFirstOfRun ? "first" : ""}`,
    {},
    h("td.origin", {}, isFirstOfRun && origin()),
    h("td.line-number", {}, toOrigin ? h("a", toOrigin, line.number) : line.number),
    h(`td.code.${isNew ? "plus" : ""}`, {}, tokens(line.tokens)),
  );
}

export class FileHistory {
  element = h("div.review");
  #caption = h("p.facts.version", { role: "status" });
  #contents = h("div.file-body");
  #versions = [];
  #sliding = 0;

  constructor(path, at) {
    Object.assign(this, { path, at });
    load(this.element, () => this.#build());
  }

  async refresh(happened) {
    if (happened && this.#versions.length) await load(this.element, () => this.#build(), { quietly: true });
  }

  async #build() {
    const found = await call("versions", { path: this.path, ...labels() });
    if (this.drawn === (this.drawn = JSON.stringify(found))) return [...this.element.children];
    offerLabels(found.versions);
    const versions = (this.#versions = found.versions.toReversed());
    this.isSecret = found.secret;
    const heading = h(
      "header",
      {},
      h(
        "p.facts",
        {},
        h("strong.kind", {}, "file"),
        found.more ? `the newest ${number(versions.length)} versions` : plural(versions.length, "version"),
      ),
      h("h1.step", {}, shownPath(this.path)),
    );
    if (!versions.length)
      return [heading, empty("No versions", "No turn that is kept has changed this file.")];
    const asked = versions.findIndex((version) => nameOf(version) === this.at);
    const slider = h("input", {
      type: "range",
      min: 0,
      max: versions.length - 1,
      ariaLabel: "Version",
      "data-id": "version",
    });
    slider.value = asked < 0 ? versions.length - 1 : asked;
    slider.oninput = () => this.#slideTo(slider.valueAsNumber);
    const move = (step) => () => {
      slider.valueAsNumber += step;
      slider.oninput();
    };
    this.#describe(slider.valueAsNumber);
    await this.#showVersion(versions[slider.valueAsNumber]);
    const older = button("‹", move(-1), { key: "[", ariaLabel: "Older version" });
    const newer = button("›", move(1), { key: "]", ariaLabel: "Newer version" });
    return [heading, toolbar(older, slider, newer, this.#caption), h("div.file", {}, this.#contents)];
  }

  #slideTo(index) {
    const version = this.#versions[index];
    this.#describe(index);
    clearTimeout(this.#sliding);
    this.#sliding = setTimeout(() => {
      if (!this.element.isConnected) return;
      this.at = nameOf(version);
      history.replaceState(null, "", address({ ...route(), at: this.at }));
      this.#showVersion(version);
    }, SLIDE_MILLISECONDS);
  }

  #describe(index) {
    const version = this.#versions[index];
    const { ref, session, time, path } = version;
    fill(
      this.#caption,
      h("strong.kind", {}, `${index + 1} of ${number(this.#versions.length)}`),
      ref === null && "As it is now, after changes that were not recorded",
      ref !== null && !version.after && `As it was before ${refKind(ref)} ${ref}`,
      ref !== null &&
        version.after && [
          h("a.kind", { href: toStep(ref, path) }, `${refKind(ref)} ${ref}`),
          isByHand(version) ? badge("by hand", "person") : session && badge(visible(session)),
          when(time),
          h("span.label", {}, title({ id: ref, ...version })),
        ],
    );
  }

  #showVersion(version) {
    const build = () => this.#blame(version, 0);
    if (!this.isSecret) return load(this.#contents, build, { quietly: true });
    fill(this.#contents, secretCover(build));
  }

  async #blame(version, offset) {
    const { path, size: bytes, ref, after } = version;
    if (bytes === null) return placeholder("The file did not exist then.");
    const source = { path, ref, after };
    if (ref !== null && isImage(path, bytes)) return h("div.pictures", {}, picture(source, size(bytes)));
    let page;
    try {
      page = await call("blame", { ...source, offset, ...labels(), ...(this.isSecret && { secrets: true }) });
    } catch (error) {
      if (ref === null || error.code === "unreachable") throw error;
      const open = () => openViewer(source, { bytes, version: nameOf(version) });
      return placeholder(prose(error.message), button("Open", open));
    }
    const next = offset + page.lines.length;
    if (!page.lines.length) return placeholder("The file was empty then.");
    const rows = page.lines.map((line, index) =>
      blameRow(line, line.ref !== page.lines[index - 1]?.ref, version),
    );
    const columns = ["origin", "narrow", ""].map((width) => h(`col.${width}`));
    const showMore = () => load(rest, () => this.#blame(version, next));
    const rest = h("div", {}, button("Show more lines", showMore, { style: "more" }));
    return [
      h("table.diff.blame", {}, h("colgroup", {}, columns), h("tbody", {}, rows)),
      next < page.total && rest,
    ];
  }
}
