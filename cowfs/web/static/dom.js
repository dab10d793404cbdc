// Builds elements. A string only ever becomes a text node.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(properties)) {
    if (value === undefined || value === null) continue;
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...present(children));
  return element;
}

// Keeps the keyboard's place where the focused control has a `data-id`.
export function fill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.id;
  element.replaceChildren(...present(children));
  if (focused) element.querySelector(`[data-id="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  return element;
}

export const byId = (id) => document.getElementById(id);
