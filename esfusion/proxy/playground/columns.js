// Draws the rankings that the server sent. Text only ever enters the page as text nodes.

const LEGS = ["lexical", "vector"];
const TITLES = { lexical: "Lexical", vector: "Vector", fused: "Fused", native: "Native" };

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const number = (value) => (value == null ? "–" : Math.abs(value) >= 1000 ? value.toFixed(0) : value.toFixed(Math.abs(value) < 1 ? 4 : 3));

function placeOf(answer, list, key) {
  const at = answer.lists[list].findIndex((hit) => hit.key === key);
  return at < 0 ? null : { ...answer.lists[list][at], rank: at + 1 };
}

// One bar for each candidate, best first, between the list's lowest and highest score.
function plot(list, hits, page) {
  const scores = hits.map((hit) => hit.score);
  const low = Math.min(...scores), high = Math.max(...scores);
  const slots = Math.max(hits.length, 30);
  const bars = hits.map((hit, at) => {
    const height = high > low ? 6 + (94 * (hit.score - low)) / (high - low) : 100;
    const bar = { x: at, y: 100 - height, width: 0.8, height, class: at < page ? "shown" : "", "data-key": hit.key };
    return shape("rect", bar, shape("title", {}, `Rank ${at + 1}: ${number(hit.score)}`));
  });
  const label = `${TITLES[list]} scores by rank, from ${number(high)} to ${number(low)}`;
  return [
    shape("svg", { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label }, ...bars),
    element("div", "axis soft", element("span", "", `${number(high)} at rank 1`), element("span", "", `${number(low)} at rank ${hits.length}`)),
  ];
}

// `from` and `to` are a hit's ranks before and after fusion.
function chip(list, rank, from, to) {
  const made = element("span", `chip ${list}`, `${TITLES[list][0]} ${rank ?? "–"}`);
  made.title = rank ? `${TITLES[list]} rank ${rank}` : `Not in the ${list} list`;
  if (from && to && from !== to) made.append(" ", element("span", to < from ? "up" : "down", `${to < from ? "▲" : "▼"}${Math.abs(from - to)}`));
  return made;
}

function breakdown(answer, key) {
  const row = (className, name, ...cells) => element("tr", className, element("th", "", name), ...cells.map((cell) => element("td", "", cell)));
  const fused = placeOf(answer, "fused", key);
  const rows = LEGS.map((list, at) => {
    const leg = fused?.legs[at] ?? placeOf(answer, list, key);
    return row(list, TITLES[list], leg?.rank ?? "–", number(leg?.score), number(leg?.contribution));
  });
  if (Math.abs(fused?.adjustment) >= 5e-5) rows.push(row("", "Adjustment", "", "", number(fused.adjustment)));
  return element("table", "", row("", "", "Rank", "Raw score", "Contribution"), ...rows, row("fused", "Fused", fused?.rank ?? "–", "", number(fused?.score)));
}

function hitRow(answer, list, hit, rank) {
  const { id, title, text } = answer.documents[hit.key];
  const fused = placeOf(answer, "fused", hit.key)?.rank;
  const chips = list === "fused" ? LEGS.map((leg, at) => chip(leg, hit.legs[at]?.rank, hit.legs[at]?.rank, rank)) : [chip("fused", fused, rank, fused)];
  const summary = element("summary", "", element("span", "rank", rank), Object.assign(element("span", "name", title || id), { title: title || id }), element("span", "score soft", number(hit.score)),
    element("span", "line", element("span", "text soft", text), ...chips));
  const more = element("div", "more", breakdown(answer, hit.key), element("p", "", text), element("p", "soft", `${id} in ${JSON.parse(hit.key)[0]}`));
  const mark = Object.assign(element("button", "mark"), { type: "button", value: id, title: "Relevant (R)", ariaLabel: `Relevant: ${title || id}` });
  const row = element("li", fused <= answer.page ? "hit" : "hit dropped", element("details", "", summary, more), mark);
  row.dataset.key = hit.key;
  return row;
}

export function columns(answer) {
  const notes = { lexical: answer.fields.join(", "), vector: answer.vector_field, fused: answer.setting.name, native: answer.stand_in ? "compat stands in" : "the cluster’s own fusion" };
  return Object.entries(answer.lists).map(([list, hits]) => {
    const top = element("div", "top", element("h2", "", TITLES[list], " ", element("span", "soft", notes[list])));
    if (list === "native" && answer.stand_in) {
      top.append(Object.assign(element("p", "soft", "This cluster cannot fuse the search by itself, so this is what its engine’s fusion would give."), { title: answer.stand_in }));
    } else {
      top.append(...(hits.length ? plot(list, hits, answer.page) : [element("p", "soft", "No hits.")]));
    }
    const rows = hits.slice(0, answer.page).map((hit, at) => hitRow(answer, list, hit, at + 1));
    const column = element("section", `column ${list}`, top, element("ol", "", ...rows), element("p", "beyond soft"));
    column.dataset.list = list;
    return column;
  });
}

// Lights one document up in every column and plot, and says where it is if that is off the page.
export function trace(answer, key) {
  for (const each of document.querySelectorAll("[data-key]")) each.classList.toggle("traced", each.dataset.key === key);
  const traced = answer.documents[key];
  for (const column of document.querySelectorAll(".column")) {
    const hits = answer.lists[column.dataset.list], place = placeOf(answer, column.dataset.list, key);
    const away = Boolean(traced) && !(place?.rank <= answer.page), foot = column.querySelector(".beyond");
    const rest = hits.length > answer.page ? `${hits.length - answer.page} more candidates` : "";
    foot.textContent = away ? `${place ? `Rank ${place.rank}` : `Not among these ${hits.length}`}: ${traced.title || traced.id}` : rest;
    foot.classList.toggle("traced", away);
  }
}
