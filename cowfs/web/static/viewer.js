// One saved version of a file: an image, or text by the page.

import { fileAddress, textPage } from "./api.js";
import { fill, h } from "./dom.js";
import { shownPath, size, visibleText } from "./format.js";
import { secretCover } from "./secrets.js";
import { button, load, openDialog, pager } from "./widgets.js";

const LARGEST_IMAGE = 20 << 20;

export const isImage = (path, bytes) =>
  /\.(avif|bmp|gif|ico|jpe?g|png|webp)$/i.test(path) && bytes <= LARGEST_IMAGE;

export function picture(source, caption) {
  const onerror = () => image.replaceWith(h("p.muted", {}, "This cannot be shown as an image."));
  const image = h("img", { src: fileAddress("image", source), alt: caption, loading: "lazy", onerror });
  return h("figure", {}, image, h("figcaption", {}, caption));
}

export const downloadLink = (source) =>
  h("a.button", { href: fileAddress("download", source), download: "" }, "Download");

export function openViewer(source, { bytes, secret, version }) {
  const { body, footer, close } = openDialog(`${shownPath(source.path)} (${version})`, "wide");
  const pages = h("div.grow");
  const contents = h("div");
  const showPage = (page) =>
    load(contents, async () => {
      const found = await textPage(source, page);
      fill(pages, pager(page, found.pages, showPage, size(found.size)));
      if (found.text === null) return h("p.placeholder", {}, `Binary contents, ${size(found.size)}.`);
      return found.size
        ? h("pre", {}, visibleText(found.text))
        : h("p.placeholder", {}, "This file is empty.");
    });
  function show() {
    if (isImage(source.path, bytes)) return picture(source, size(bytes));
    showPage(0);
    return contents;
  }
  fill(footer, pages, downloadLink(source), button("Close", close));
  fill(body, secret ? secretCover(show, () => fill(pages)) : show());
}
