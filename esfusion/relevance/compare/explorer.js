// Lists the queries, and shows two rankings of one. Text from queries and documents only ever becomes text nodes.
"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const blocks = document.querySelectorAll("script.block");
const CONTROLS = ["left", "right", "order", "find"];
const LISTED = 100;
const DIFFERENT = { "Most different first": ({ change }) => -Math.abs(change) };
const ORDERS = data.judged
  ? { ...DIFFERENT, "Losses first": ({ change }) => change, "Wins first": ({ change }) => -change }
  : { "Most hits lost first": ({ change, lost }) => -lost - change / 2, ...DIFFERENT, "Most alike first": ({ change }) => change };
const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u;
const signed = (value, digits) => (value < 0 ? "−" : value ? "+" : "") + Math.abs(value).toFixed(digits);
const count = (number) => number.toLocaleString("en");
const tone = (value) => (!data.judged || !value ? "" : value > 0 ? "good" : "bad");
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const sides = () => [+$("left").value, +$("right").value];

function fillIn(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fillIn(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fillIn(document.createElementNS($("bars").namespaceURI, tag), attributes, children);

// A browser goes by the first letter, but a Hebrew or Arabic text often starts with a Latin brand name.
function directed(text, attributes = {}) {
  const words = text.match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const most = 2 * words.filter((word) => RIGHT_TO_LEFT.test(word)).length > words.length;
  return html("bdi", { dir: most ? "rtl" : "auto", ...attributes }, text);
}

// The page keeps its own choices for Back and Reload. A browser would restore the controls, but not the list.
function remember(row) {
  history.replaceState({ row, ...Object.fromEntries(CONTROLS.map((id) => [id, $(id).value])) }, "");
}

function restore(state) {
  for (const id of CONTROLS) {
    const isOffered = !$(id).options || [...$(id).options].some((option) => option.value === state[id]);
    if (isOffered) $(id).value = state[id];
  }
}

// Returns each query with its change from left to right, which is null if a search failed.
function changes() {
  const [left, right] = sides();
  return data.rows.map(([id, text, values, lost], row) => {
    const change = data.judged ? values[right] - values[left] : 1 - values[right];
    return { id, text, row, lost: lost[right], change: values[left] === null || values[right] === null ? null : change };
  });
}

function tally(queries) {
  const [left, right] = sides().map((arm) => data.arms[arm]);
  const values = queries.map((query) => query.change).filter((change) => change !== null);
  const [wins, losses] = [1, -1].map((sign) => count(values.filter((change) => sign * change > 0).length));
  const failed = queries.length - values.length;
  $("tally").textContent = (data.judged
    ? `${data.metric} of ${right} less ${left}, for each query, sorted: ${wins} better, ${losses} worse.`
    : `How far ${right} is from ${left} (1 − ${data.metric}), for each query, sorted: ${wins} differ.`
  ) + (failed ? ` Left out, since a search failed: ${count(failed)}. Those are listed first.` : "");
  drawBars(values);
}

function drawBars(values) {
  const sorted = Float64Array.from(values).sort().reverse();
  const shown = Math.min(sorted.length, 400);
  const reach = Math.max(sorted[0], -sorted.at(-1)) || 1;
  const [zero, height] = data.judged ? [65, 56] : [121, 112];
  const bars = Array.from({ length: shown }, (_, n) => {
    const value = sorted[Math.round((n * (sorted.length - 1)) / Math.max(1, shown - 1))];
    const size = (height * Math.abs(value)) / reach;
    return svg("rect", { class: tone(value) || "faint", x: `${(100 * n) / shown}%`, width: `${85 / shown}%`,
      y: value > 0 ? zero - size : zero, height: size });
  });
  const marks = (data.judged ? [1, 0, -1] : [1, 0]).map((side) =>
    svg("text", { x: -8, y: zero - side * height + 4, "text-anchor": "end" }, side ? signed(side * reach, 2) : "0"));
  $("bars").replaceChildren(svg("line", { class: "grid", x1: 0, x2: "100%", y1: zero, y2: zero }), ...bars, ...marks);
}

let current = null;

// Lists the queries as the controls say, and shows the one in `row`, or else the first.
function explore(row) {
  const all = changes();
  tally(all);
  const words = folded($("find").value).split(/\s+/);
  const found = all.filter((query) => {
    const text = folded(`${query.id} ${query.text} ${query.change === null ? "failed" : ""}`);
    return words.every((word) => text.includes(word));
  });
  const key = ORDERS[$("order").value];
  found.sort((a, b) => (b.change === null) - (a.change === null) || key(a) - key(b));
  current = found.find((query) => query.row === row) ?? found[0];
  $("list").replaceChildren();
  $("list").scrollTop = 0;
  list(found);
  show();
}

function list(queries) {
  for (const query of queries.slice(0, LISTED)) {
    const change = query.change === null ? "failed" : data.judged ? signed(query.change, 3) : query.change.toFixed(3);
    const button = html("button", { title: query.text }, directed(query.text), html("span", { class: tone(query.change) }, change));
    if (query === current) button.setAttribute("aria-current", "true");
    button.onclick = () => {
      $("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
      button.setAttribute("aria-current", "true");
      current = query;
      show();
    };
    $("list").append(button);
  }
  if (queries.length <= LISTED) return;
  const more = html("button", { class: "soft" }, `Show more (${count(queries.length - LISTED)} left)`);
  more.onclick = () => {
    list(queries.slice(LISTED));
    more.nextSibling.focus();
    more.remove();
  };
  $("list").append(more);
}

async function unpack(script) {
  const bytes = Uint8Array.from(atob(script.textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

async function show() {
  const query = current;
  remember(query?.row);
  if (!query) {
    $("query").textContent = "No query matches.";
    return $("sides").replaceChildren();
  }
  const block = await unpack(blocks[Math.floor(query.row / data.block)]);
  if (current !== query) return;
  const lists = block.lists[query.row % data.block];
  $("query").replaceChildren(directed(query.text), " ", html("span", { class: "soft" }, query.id === query.text ? "" : `(query ${query.id})`));
  $("sides").replaceChildren(...sides().map((arm, side) => {
    const value = data.rows[query.row][2][arm];
    const heading = html("h3", {}, data.arms[arm], " ", html("span", { class: "soft" }, value === null ? "" : `${data.metric} ${value.toFixed(3)}`));
    const [hits, others] = [lists[arm], lists[sides()[1 - side]]];
    if (!Array.isArray(hits) || !hits.length) return html("div", {}, heading, html("p", { class: "bad" }, hits.length ? `Failed: ${hits}` : "No hits."));
    return html("div", {}, heading, ...hits.map(([doc, score, grade], place) => {
      const facts = [score === null ? "" : `score ${score}`, whereIn(others, doc, place, side ? "left" : "right")];
      return hit(block.documents[doc], place, grade, facts.filter(Boolean).join(" · "));
    }));
  }));
}

function whereIn(others, doc, place, side) {
  if (!Array.isArray(others)) return "";
  const there = others.findIndex((other) => other[0] === doc);
  return there < 0 ? "only here" : there === place ? "same rank" : `#${there + 1} on the ${side}`;
}

function hit([index, id, title, text], place, grade, facts) {
  const judgment = !data.judged ? "" : grade === null ? "unjudged" : `grade ${grade}`;
  const about = html("span", { class: "about" },
    html("span", { class: "id" }, `${place + 1}. `, directed(id), data.severalIndices ? ` in ${index}` : ""),
    html("span", { class: grade > 0 ? "good" : "soft" }, judgment), html("span", { class: "soft" }, facts));
  return html("details", { class: grade > 0 ? "hit relevant" : "hit" },
    html("summary", {}, about, directed(title, { class: "title" }), directed(text, { class: "text soft" })));
}

for (const side of ["left", "right"]) $(side).append(...data.arms.map((name, place) => html("option", { value: place }, name)));
$("right").value = data.arms.indexOf(data.rival);
$("left").disabled = !data.judged; // overlap is measured with the baseline
$("order").append(...Object.keys(ORDERS).map((text) => html("option", {}, text)));
for (const id of CONTROLS) $(id).oninput = () => explore();
if (history.state) restore(history.state);
explore(history.state?.row);
