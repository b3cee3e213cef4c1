// The list of judgments.

import { $, button, counted, element, written } from "./dom.js";
import { exportWorkbook } from "./files.js";
import * as judgments from "./judgments.js";
import { call } from "./proxy.js";
import { fusion, state, top, view } from "./state.js";
import { drawSteps } from "./steps.js";

const opened = new Set(); // the queries whose judgments are shown

function row(judgment) {
  const { index, id, grade, title, model } = judgment;
  const onclick = () => judgments.remove(state.get("index"), [judgment]);
  const name = element("th", "", written("div", "", title || id), element("div", "soft", `${id} in ${index ?? "any index"}`));
  return element("tr", "", name, element("td", "", `Grade ${grade}${model ? ", model-labelled" : ""}`), element("td", "", button("", "Remove", { onclick, ariaLabel: `Remove ${title || id}` })));
}

// A table is made only when it is opened, since there may be thousands of rows.
function group([query, judged]) {
  const relevant = judged.filter((each) => each.grade > 0).length, table = element("table", "");
  const summary = element("summary", "", written("b", "", query), " ", element("span", "soft", `${relevant} relevant of ${judged.length}`));
  const details = Object.assign(element("details", "", summary, table), { open: opened.has(query) });
  details.ontoggle = () => {
    details.open ? opened.add(query) : opened.delete(query);
    table.replaceChildren(...judged.toSorted((one, other) => other.grade - one.grade).map(row));
  };
  return details;
}

function draw() {
  if (view() !== "judgments") return;
  const byQuery = judgments.byQuery(state.get("index")), hadFocus = $("listed").contains(document.activeElement);
  $("listed").replaceChildren(...[...byQuery].map(group));
  if (hadFocus) ($("listed").querySelector("[open] summary") ?? $("listed").querySelector("summary"))?.focus();
  $("listed-count").textContent = `${counted(judgments.all(state.get("index")).length, "judgment")} for ${counted(byQuery.size, "query", "queries")}`;
  $("workbook").disabled = $("forget").disabled = !byQuery.size;
}

export function start() {
  $("workbook").onclick = () => exportWorkbook(state.get("index"));
  $("forget").onclick = () => {
    const target = state.get("index");
    if (confirm(`Clear every judgment for ${target}?`)) judgments.remove(target, judgments.all(target));
  };
  judgments.onChange(draw);
}

export async function show() {
  const index = state.get("index");
  draw();
  drawSteps($("commands"), []);
  if (!index) return;
  const { steps } = await call("commands", { index, top: top(), fusion: fusion() }).catch((error) => ({ steps: [[error.message, ""]] }));
  if (index === state.get("index")) drawSteps($("commands"), steps);
}
