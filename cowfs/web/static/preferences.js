// Light or dark, and unified or side by side.

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

export function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
}

export const sideBySide = () => localStorage.layout === "split";

export function toggleLayout() {
  localStorage.layout = sideBySide() ? "unified" : "split";
  for (const element of document.querySelectorAll("[data-follows-layout]")) {
    element.dispatchEvent(new Event("layoutchange"));
  }
}

export function followLayout(element, draw) {
  element.dataset.followsLayout = "";
  element.addEventListener("layoutchange", draw);
  draw();
  return element;
}
