// One saved version of a file: an image, or text by the page.

import { fileAddress, textPage } from "./api.js";
import { fill, h } from "./dom.js";
import { size, visible, visibleText } from "./format.js";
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

export const secretCover = (reveal) =>
  h("p.placeholder", {}, "Hidden, as the name suggests a secret.", button("Show contents", reveal));

export function openViewer(source, { bytes, secret, version }) {
  const { body, footer, close } = openDialog(`${visible(source.path)} (${version})`, "wide");
  const pages = h("div.grow");
  const showPage = (page) =>
    load(body, async () => {
      const found = await textPage(source, page);
      fill(pages, pager(page, found.pages, showPage, size(found.size)));
      if (found.text === null) return h("p.placeholder", {}, `Binary contents, ${size(found.size)}.`);
      return found.size
        ? h("pre", {}, visibleText(found.text))
        : h("p.placeholder", {}, "This file is empty.");
    });
  const show = () => (isImage(source.path, bytes) ? fill(body, picture(source, size(bytes))) : showPage(0));
  fill(footer, pages, downloadLink(source), button("Close", close));
  if (secret) fill(body, secretCover(show));
  else show();
}
