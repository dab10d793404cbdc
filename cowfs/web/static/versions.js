// One file's own history: a slider through its versions, and beside each line the step that wrote it.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { placeholder } from "./file.js";
import { number, plural, refKind, shownPath, size, title, visible, when } from "./format.js";
import { BlamedLines, isByHand, toStep } from "./lines.js";
import { address, route } from "./route.js";
import { labels, offerLabels, secretCover } from "./secrets.js";
import { isImage, openViewer, picture } from "./viewer.js";
import { badge, button, empty, load, prose, toolbar } from "./widgets.js";

const SLIDE_MILLISECONDS = 120;

const nameOf = ({ ref, after }) => (ref === null ? "now" : `${after ? "" : "before "}${ref}`);

export class FileHistory {
  element = h("div.review");
  #caption = h("p.facts.version", { role: "status" });
  #contents = h("div.file-body");
  #versions = [];
  #sliding = 0;
  #lines;
  // The controls are built once, so that they keep the keyboard's focus when a new version arrives.
  #slider = h("input", { type: "range", min: 0, ariaLabel: "Version" });
  #toolbar;
  #file = h("div.file", {}, this.#contents);

  // The file is the one that was at `path` on the given `side` of the ref `of`, or else the one there now.
  constructor(path, { at, of, side }) {
    Object.assign(this, { path, at, moment: { ref: of, after: side !== "before" } });
    this.#lines = new BlamedLines(`${of} ${path}`);
    const slider = this.#slider;
    slider.oninput = () => this.#slideTo(slider.valueAsNumber);
    const move = (step) => () => {
      slider.valueAsNumber += step;
      slider.oninput();
    };
    const older = button("‹", move(-1), { key: "[", ariaLabel: "Older version" });
    const newer = button("›", move(1), { key: "]", ariaLabel: "Newer version" });
    this.#toolbar = toolbar(older, slider, newer, this.#lines.controls, this.#caption);
    load(this.element, () => this.#build());
  }

  async refresh(happened) {
    if (happened && this.#versions.length) await load(this.element, () => this.#build(), { quietly: true });
  }

  async #build() {
    const found = await call("versions", { path: this.path, ...this.moment, ...labels() });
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
      h("h1.step", {}, shownPath(found.path)),
      found.path !== this.path && h("p.muted", {}, `It was called ${shownPath(this.path)}.`),
    );
    if (!versions.length)
      return [heading, empty("No versions", "No turn that is kept has changed this file.")];
    const asked = versions.findIndex((version) => nameOf(version) === this.at);
    const slider = this.#slider;
    slider.max = versions.length - 1;
    slider.value = asked < 0 ? versions.findLastIndex((version) => version.size !== null) : asked;
    this.#describe(slider.valueAsNumber);
    await this.#showVersion(versions[slider.valueAsNumber]);
    return [heading, this.#toolbar, this.#file];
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
    const build = () => this.#contentsOf(version);
    if (!this.isSecret) return load(this.#contents, build, { quietly: true });
    fill(
      this.#contents,
      secretCover(build, () => this.#lines.forget()),
    );
  }

  async #contentsOf(version) {
    const { path, size: bytes, ref, after } = version;
    const source = { path, ref, after };
    if (bytes === null || (ref !== null && isImage(path, bytes))) {
      this.#lines.forget();
      if (bytes === null) return placeholder("The file was deleted then.");
      return h("div.pictures", {}, picture(source, size(bytes)));
    }
    try {
      return await this.#lines.show(version, { ...labels(), ...(this.isSecret && { secrets: true }) });
    } catch (error) {
      this.#lines.forget();
      if (ref === null || error.code === "unreachable") throw error;
      const open = () => openViewer(source, { bytes, version: nameOf(version) });
      return placeholder(prose(error.message), button("Open", open));
    }
  }
}
