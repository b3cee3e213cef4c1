// Draws steps that the proxy wrote, each an instruction and perhaps some text to copy.

import { button, element } from "./dom.js";

function copier(pre) {
  const status = Object.assign(element("span", "copied soft"), { role: "status" });
  const onclick = async () => {
    try {
      await navigator.clipboard.writeText(pre.textContent);
      status.textContent = "Copied";
    } catch { // browsers keep the clipboard from a plain HTTP page that is not on loopback
      getSelection().selectAllChildren(pre);
      status.textContent = "Selected: press Ctrl-C or ⌘C";
    }
  };
  return element("div", "copier", button("copy", "Copy", { onclick }), status);
}

export function drawSteps(list, steps) {
  list.replaceChildren(...steps.map(([instruction, code]) => {
    const words = instruction.split("`").map((part, at) => (at % 2 ? element("code", "", part) : part));
    const pre = element("pre", "", code);
    return element("li", "", element("p", "", ...words), code && element("div", "code", pre, copier(pre)));
  }));
}
