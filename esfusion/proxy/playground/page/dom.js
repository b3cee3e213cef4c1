// Text only ever enters the page as text nodes.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// An element for a query or a document's text, which may run from right to left.
export const written = (tag, className, text) => Object.assign(element(tag, className, text), { dir: "auto" });

export const button = (className, text, more) => Object.assign(element("button", className, text), { type: "button" }, more);

export const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

// Writes a notice, or hides it if there is no text. A screen reader would read the same text out again.
export function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).hidden = !text;
}
