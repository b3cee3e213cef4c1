// Text from queries and documents only ever becomes text nodes.
"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const arms = data.arms.map((name) => ({ name, leg: name in data.legs, ...(data.profiles[name] ?? data.legs[name]) }));
const blocks = document.querySelectorAll("script.block");
const LISTED = 100;
const ORDERS = {
  "Most different first": (change) => -Math.abs(change),
  ...(data.judged ? { "Losses first": (change) => change, "Wins first": (change) => -change } : { "Most alike first": Math.abs }),
};
const signed = (value, digits) => (value < 0 ? "−" : value ? "+" : "") + Math.abs(value).toFixed(digits);
const count = (number) => number.toLocaleString("en");
const tone = (value) => (!data.judged || !value ? "" : value > 0 ? "good" : "bad");

function fillIn(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fillIn(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fillIn(document.createElementNS($("plot").namespaceURI, tag), attributes, children);

function summarize() {
  const [, claim, evidence] = data.verdict.match(/^(.*?)[:;] (.*)$/s);
  $("about").textContent = `esfusion comparison · index ${data.index} · ${count(data.queries)} queries · seed ${data.seed}`;
  $("claim").textContent = claim;
  $("evidence").textContent = evidence.replace(/^only/, "Only");
  const metrics = Object.keys(arms[0]).filter((key) => key.includes("@") && !(data.judged && /^(RBO|Overlap)/.test(key)));
  const tests = data.judged ? [`${data.metric} gain`, "95% interval", "Won / tied / lost", "p"] : [];
  const rows = arms.map((arm) => {
    const d = arm.difference;
    const cells = metrics.map((key) => html("td", { class: key === data.metric ? "deciding" : "" }, arm[key].toFixed(4)));
    const tested = d
      ? [signed(d.mean, 4), `${signed(d.low, 3)} to ${signed(d.high, 3)}`, `${d.wins} / ${d.ties} / ${d.losses}`,
         d.p < 0.001 ? "<0.001" : d.p.toFixed(3)]
      : tests.map((_, place) => (place ? "" : "baseline"));
    cells.push(...[arm.p50_ms, arm.p95_ms].map((ms) => html("td", {}, ms?.toFixed(1) ?? "–")));
    cells.push(...tested.map((text, place) => html("td", { class: d?.p < 0.05 && place % 3 === 0 ? tone(d.mean) : "" }, text)));
    return html("tr", {}, html("td", { class: arm.leg ? "" : "deciding" }, arm.name), ...cells);
  });
  $("summary").append(html("tr", {}, ...["Arm", ...metrics, "p50 ms", "p95 ms", ...tests].map((text) => html("th", {}, text))), ...rows);
  $("method").textContent = (data.judged
    ? "p is from a paired t-test, corrected for the number of arms (Holm). Colour marks p < 0.05. Intervals are uncorrected. "
    : `Overlap and rank-biased overlap (RBO) are with ${data.baseline}: 1 is the same list. `
  ) + "Latency is at the client, warm, one search at a time, in shuffled order.";
  $("diagnoses").append(...(data.diagnoses.length ? data.diagnoses : ["Nothing stands out."]).map((text) => html("li", {}, text)));
}

function ticks(low, high) {
  const rough = Math.max(high - low, 0.01) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(2, Math.ceil(high / step) - first + 1);
  return Array.from({ length }, (_, n) => +((first + n) * step).toPrecision(6));
}

function plot() {
  $("plot-title").textContent = `${data.metric} against latency`;
  const timed = arms.filter((arm) => arm.p50_ms !== null).sort((a, b) => b[data.metric] - a[data.metric]);
  const xs = ticks(0, Math.max(...timed.map((arm) => arm.p50_ms)) * 1.25);
  const ys = ticks(Math.min(...timed.map((arm) => arm.interval[0])), Math.max(...timed.map((arm) => arm.interval[1])));
  const x = (ms) => 44 + (520 * ms) / xs.at(-1);
  const y = (value) => 256 - (244 * (value - ys[0])) / (ys.at(-1) - ys[0]);
  const add = (...parts) => $("plot").append(svg(...parts));
  for (const tick of ys) {
    add("line", { x1: 44, x2: 564, y1: y(tick), y2: y(tick) });
    add("text", { x: 36, y: y(tick) + 4, "text-anchor": "end" }, tick.toFixed(Math.max(...ys.map((t) => `${t}`.length - 2), 0)));
  }
  for (const tick of xs) add("text", { x: x(tick), y: 274, "text-anchor": "middle" }, tick);
  add("text", { x: 304, y: 295, "text-anchor": "middle" }, "Median latency in ms. Bars are 95% intervals of the mean.");
  const labels = [];
  for (const arm of timed) {
    const kind = arm.leg ? "leg" : "profile";
    const [cx, cy] = [x(arm.p50_ms), y(arm[data.metric])];
    add("line", { class: kind, x1: cx, x2: cx, y1: y(arm.interval[0]), y2: y(arm.interval[1]), opacity: 0.4 });
    add("circle", { class: kind, cx, cy, r: 4.5 });
    const near = labels.filter((other) => Math.abs(other.x - cx) < 90);
    labels.push({ x: cx, y: Math.max(cy + 4, ...near.map((other) => other.y + 14)) });
    add("text", { class: "name", x: cx + 9, y: labels.at(-1).y }, arm.name);
  }
}

const sides = () => [+$("left").value, +$("right").value];

function drawBars(values) {
  const sorted = Float64Array.from(values).sort().reverse();
  const shown = Math.min(sorted.length, 400);
  const reach = Math.max(sorted[0], -sorted.at(-1)) || 1;
  const [zero, height] = data.judged ? [65, 56] : [121, 112];
  const width = 1150 / shown;
  const bars = Array.from({ length: shown }, (_, n) => {
    const value = sorted[Math.round((n * (sorted.length - 1)) / Math.max(1, shown - 1))];
    const size = (height * Math.abs(value)) / reach;
    return svg("rect", { class: tone(value) || "leg", "stroke-width": 0, x: 50 + n * width, width: width * 0.85,
      y: value > 0 ? zero - size : zero, height: size });
  });
  const marks = (data.judged ? [1, 0, -1] : [1, 0]).map((side) =>
    svg("text", { x: 42, y: zero - side * height + 4, "text-anchor": "end" }, side ? signed(side * reach, 2) : "0"));
  $("bars").replaceChildren(svg("line", { x1: 50, x2: 1200, y1: zero, y2: zero }), ...bars, ...marks);
}

function explore() {
  const [left, right] = sides();
  const all = data.rows.map(([id, text, values], row) => ({ id, text, row, change: values[right] - values[left] }));
  if (!data.judged) for (const each of all) each.change = 1 - data.rows[each.row][2][right];
  const changes = all.map((each) => each.change);
  const [wins, losses] = [1, -1].map((sign) => count(changes.filter((change) => sign * change > 0).length));
  $("tally").textContent = data.judged
    ? `${data.metric} of ${arms[right].name} less ${arms[left].name}, for each query, sorted: ${wins} better, ${losses} worse.`
    : `How far ${arms[right].name} is from ${data.baseline} (1 − ${data.metric}), for each query, sorted: ${wins} differ.`;
  drawBars(changes);
  const wanted = $("find").value.toLowerCase();
  const found = all.filter((each) => `${each.id} ${each.text}`.toLowerCase().includes(wanted));
  const key = ORDERS[$("order").value];
  found.sort((a, b) => key(a.change) - key(b.change));
  $("list").replaceChildren();
  $("list").scrollTop = 0;
  list(found);
  if (found.length) return $("list").firstChild.click();
  latest = null;
  $("query").textContent = "No query matches.";
  $("sides").replaceChildren();
}

function list(queries) {
  for (const query of queries.slice(0, LISTED)) {
    const change = data.judged ? signed(query.change, 3) : query.change.toFixed(3);
    const button = html("button", { title: query.text }, html("span", {}, query.text), html("span", { class: tone(query.change) }, change));
    button.onclick = () => {
      $("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
      button.setAttribute("aria-current", "true");
      show(query);
    };
    $("list").append(button);
  }
  if (queries.length <= LISTED) return;
  const more = html("button", { class: "soft" }, `Show more (${count(queries.length - LISTED)} left)`);
  more.onclick = () => {
    more.remove();
    list(queries.slice(LISTED));
  };
  $("list").append(more);
}

let latest = null;
async function show(query) {
  latest = query;
  const bytes = Uint8Array.from(atob(blocks[Math.floor(query.row / data.block)].textContent), (letter) => letter.charCodeAt(0));
  const block = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
  if (latest !== query) return;
  const [texts, lists] = [new Map(block.texts), block.lists[query.row % data.block]];
  $("query").replaceChildren(query.text, " ", html("span", { class: "soft" }, query.id === query.text ? "" : `(query ${query.id})`));
  $("sides").replaceChildren(...sides().map((arm, side) => {
    const heading = html("h3", {}, arms[arm].name, " ", html("span", { class: "soft" }, `${data.metric} ${data.rows[query.row][2][arm].toFixed(3)}`));
    const [hits, others] = [lists[arm], lists[sides()[1 - side]]];
    if (!Array.isArray(hits) || !hits.length) return html("div", {}, heading, html("p", { class: "bad" }, hits.length ? `Failed: ${hits}` : "No hits."));
    return html("div", {}, heading, ...hits.map(([id, score, grade], place) => {
      const there = Array.isArray(others) ? others.findIndex((other) => other[0] === id) : -1;
      const where = there < 0 ? "only here" : there === place ? "same rank" : `#${there + 1} on the ${side ? "left" : "right"}`;
      const judgment = !data.judged ? "" : grade === null ? "unjudged" : `grade ${grade}`;
      return html("div", { class: grade > 0 ? "hit relevant" : "hit" },
        html("header", {}, html("b", {}, `${place + 1}. ${id}`), html("span", { class: grade > 0 ? "good" : "soft" }, judgment),
          html("span", { class: "soft" }, `score ${score} · ${where}`)),
        html("p", { class: "soft" }, texts.get(id)));
    }));
  }));
}

summarize();
plot();
for (const side of ["left", "right"]) $(side).append(...arms.map((arm, place) => html("option", { value: place }, arm.name)));
$("right").value = Math.max(1, data.arms.indexOf(data.rival));
$("left").disabled = !data.judged; // overlap is measured with the baseline
$("order").append(...Object.keys(ORDERS).map((text) => html("option", {}, text)));
for (const id of ["left", "right", "order", "find"]) $(id).oninput = explore;
explore();
