// Draws the rankings that the server sent.

import { button, element, written } from "./dom.js";

const LEGS = ["lexical", "vector"];
const TITLES = { lexical: "Lexical", vector: "Vector", fused: "Fused", native: "Native" };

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
    const place = placeOf(answer, list, key), leg = fused?.legs?.[at];
    return row(list, TITLES[list], place?.rank ?? "–", number(leg?.score ?? place?.score), number(leg?.contribution));
  });
  if (Math.abs(fused?.adjustment) >= 5e-5) rows.push(row("", "Adjustment", "", "", number(fused.adjustment)));
  return element("table", "", row("", "", "Rank", "Raw score", "Contribution"), ...rows, row("fused", "Fused", fused?.rank ?? "–", "", number(fused?.score)));
}

// Ranks are always those of the columns. Fusion's own differ once a floor, a cascade or `dedup_by` has changed a leg's list.
function hitRow(answer, list, hit, rank) {
  const { index, id, title, text } = answer.documents[hit.key], name = title || id;
  const rankIn = (other) => placeOf(answer, other, hit.key)?.rank, fused = rankIn("fused");
  const chips = list === "fused" ? LEGS.map((leg) => chip(leg, rankIn(leg), rankIn(leg), rank)) : [chip("fused", fused, rank, fused)];
  const summary = element("summary", "", element("span", "rank", rank), Object.assign(written("span", "name", name), { title: name }), element("span", "score soft", number(hit.score)),
    element("span", "line", written("span", "text soft", text), ...chips));
  summary.tabIndex = rank === 1 ? 0 : -1;
  const more = element("div", "more", breakdown(answer, hit.key), written("p", "", text), element("p", "soft", `${id} in ${index}`));
  const mark = button("mark", "", { tabIndex: -1, title: "Relevant (R)", ariaLabel: `Relevant: ${name}` });
  const row = element("li", fused <= answer.page ? "hit" : "hit dropped", element("details", "", summary, more), mark);
  row.dataset.key = hit.key;
  return row;
}

// What a leg weighed for this query, and why.
function weight(leg) {
  return leg?.weight == null ? "" : element("p", "weight soft", element("strong", "", `Weight ${Number(leg.weight.toFixed(2))}`), leg.why ? `: ${leg.why}.` : "");
}

// Why a vector hit may be missing from the fused list.
function cutOff(leg) {
  if (leg?.floor_note === "code") return element("p", "soft", "The query is a code, so a vector hit needs a lexical match too.");
  if (leg?.floor_note === "required") return element("p", "soft", "The query requires every word, so a vector hit needs a lexical match too.");
  return leg?.floor ? element("p", "soft", `Below the cut-off of ${number(leg.floor)}, a vector hit needs a lexical match too.`) : "";
}

export function columns(answer) {
  const notes = { lexical: answer.fields.join(", "), vector: answer.vector_field, fused: answer.setting.name, native: answer.stand_in ? "compat stands in" : "the cluster’s own fusion" };
  return Object.entries(answer.lists).map(([list, hits]) => {
    const top = element("div", "top", element("h2", "", TITLES[list], " ", element("span", "soft", notes[list]))), problem = answer.problems[list];
    if (list === "native" && answer.stand_in) {
      top.append(Object.assign(element("p", "soft", "This cluster cannot fuse the search by itself, so this is what its engine’s fusion would give."), { title: answer.stand_in }));
    } else if (hits.length) {
      top.append(...plot(list, hits, answer.page));
    }
    top.append(problem ? element("p", "problem", problem) : hits.length ? "" : element("p", "soft", "No hits."), weight(answer.legs[list]));
    if (list === "fused") top.append(answer.unfused ? element("p", "problem", answer.unfused) : cutOff(answer.legs.vector));
    const rows = hits.slice(0, answer.page).map((hit, at) => hitRow(answer, list, hit, at + 1));
    const column = element("section", `column ${list}`, top, element("div", "", element("ol", "", ...rows), element("p", "beyond soft")));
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
