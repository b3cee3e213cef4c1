// Grading a list of queries, each with the pooled hits of all rankings.

import { $, button, counted, element, say, written } from "./dom.js";
import * as judgments from "./judgments.js";
import { RETRY_MS, call, described, pause } from "./proxy.js";
import { change, fusion, state, top, view } from "./state.js";
import * as verdict from "./verdict.js";

const GRADES = ["Not relevant", "Relevant", "Perfect"];
const GLANCE_MS = 400; // nobody reads a query's hits in less

let asked = {}, pools = new Map(); // for each query, the proxy's answer or { error }
let drawn, cursor = 0; // the pool on the page, and the hit that the next grade is for
let isLoading = false, isEditing = false;
let arrivedAt = null; // when Enter led to this query, until one of its hits is graded

const queries = () => judgments.queries(asked.index);
const place = () => Math.max(0, Math.min(parseInt(state.get("at")) || 1, queries().length) - 1);
const current = () => queries()[place()];
const graded = () => [...judgments.byQuery(asked.index).keys()]; // also by stars, outside the list
const keysOf = (pool) => Object.keys(pool?.documents ?? {});
const ungraded = (pool) => keysOf(pool).filter((key) => judgments.gradeOf(pool, key) === undefined);

// A query without a letter or a digit has no hits, and is done too. One whose search failed is not.
function isDone(query) {
  const pool = pools.get(query);
  return Boolean(pool) && !pool.error && !ungraded(pool).length;
}

// Returns the rankings with hits to grade, if those of another have all been graded. Then the pool has changed.
function newcomers(pool) {
  const left = ungraded(pool), lists = Object.entries(pool.rankings).filter(([, keys]) => keys.length);
  const open = lists.filter(([, keys]) => keys.some((key) => left.includes(key)));
  return open.length < lists.length ? open.map(([name]) => name) : [];
}

function nextToGrade() {
  const list = queries(), at = place();
  return [...list.slice(at + 1), ...list.slice(0, at + 1)].find((query) => !isDone(query));
}

// The pools that are needed: this query's, the next one's, and for the verdict those of every query with a grade.
function nextToLoad() {
  if (view() !== "judge") return undefined;
  const wanted = [current(), nextToGrade(), ...graded()].filter(Boolean);
  return wanted.find((query) => !pools.has(query)) ?? [...pools.keys()].find((query) => wanted.includes(query) && pools.get(query).error?.mayPass);
}

async function load() {
  if (isLoading) return;
  isLoading = true;
  for (let query; (query = nextToLoad()); ) {
    const into = pools, pool = await call("pool", { ...asked, query }).catch((error) => ({ error }));
    if (!pool.error) {
      judgments.followAlias(pool);
      pool.newcomers = newcomers(pool);
    }
    into.delete(query); // so that one which keeps failing takes turns with the others
    into.set(query, pool);
    draw();
    if (pool.error?.mayPass) await pause(RETRY_MS);
  }
  isLoading = false;
}

function hitRow({ index, id, title, text }, at) {
  const grades = GRADES.map((name, grade) => button("grade", element("kbd", "", grade), { value: grade, tabIndex: -1, title: name, ariaLabel: name }));
  const words = element("div", "words", written("h3", "", title || id), written("p", "", text), element("p", "soft", `${id} in ${index}`));
  return Object.assign(element("li", "", words, element("div", "grades", ...grades, element("span", "other"))), { value: at });
}

function drawPool(pool) {
  const keys = keysOf(pool);
  if (pool !== drawn) {
    drawn = pool;
    arrivedAt &&= performance.now();
    $("pool").replaceChildren(...keys.map((key, at) => hitRow(pool.documents[key], at)));
    moveTo(Math.max(0, keys.indexOf(ungraded(pool)[0])), !document.activeElement.matches("input, select, textarea"));
  }
  keys.forEach((key, at) => {
    const row = $("pool").children[at], grade = judgments.gradeOf(pool, key);
    row.classList.toggle("graded", grade !== undefined);
    for (const each of row.querySelectorAll(".grade")) each.ariaPressed = Number(each.value) === grade;
    row.querySelector(".other").textContent = grade === undefined || grade in GRADES ? "" : `Grade ${grade}`;
  });
  const empty = !pool ? "Searching…" : pool.error ? described(pool.error) : "This query has no letter or digit, so it is left out.";
  say("no-pool", keys.length ? "" : empty);
}

function draw() {
  if (view() !== "judge") return;
  const list = queries();
  $("list-form").hidden = Boolean(list.length) && !isEditing;
  $("grading").hidden = !$("list-form").hidden;
  if ($("grading").hidden) return;
  const done = list.filter(isDone), hasHits = (query) => keysOf(pools.get(query)).length;
  const leftOut = done.filter((query) => !hasHits(query));
  const reopened = list.filter((query) => !isDone(query) && pools.get(query)?.newcomers?.length);
  const from = [...new Set(reopened.flatMap((query) => pools.get(query).newcomers))].join(", ");
  say("reopened", from && `New hits to grade in ${counted(reopened.length, "query", "queries")} that you had graded, since these rankings are new or have changed: ${from}.`);
  Object.assign($("progress"), { max: list.length, value: done.length });
  say("done", `${done.length} of ${counted(list.length, "query", "queries")} done`);
  say("left-out", leftOut.length ? `Left out, since they have no letter or digit: ${leftOut.join("; ")}` : "");
  say("judged-query", current());
  $("place").textContent = `Query ${place() + 1}`;
  $("rest").textContent = isDone(current()) ? "Go on" : "The rest are not relevant";
  $("enter").textContent = isDone(current()) ? "go on" : "the rest are not relevant";
  $("enter").parentNode.classList.toggle("due", isDone(current()));
  drawPool(pools.get(current()));
  const scored = graded().filter((query) => isDone(query) && hasHits(query)).map((query) => pools.get(query));
  verdict.show(asked, scored, done.length === list.length && !nextToLoad(), poolAgain);
}

function poolAgain() {
  pools = new Map();
  draw();
  load();
}

function moveTo(at, takesFocus = true) {
  const rows = [...$("pool").children];
  cursor = Math.max(0, Math.min(at, rows.length - 1));
  for (const row of rows) Object.assign(row, { tabIndex: row === rows[cursor] ? 0 : -1, ariaCurrent: row === rows[cursor] });
  if (!takesFocus || !rows.length) return;
  rows[cursor].style.scrollMarginTop = `${$("sheet-top").offsetHeight}px`;
  rows[cursor].focus({ preventScroll: true });
  rows[cursor].scrollIntoView({ block: "nearest" });
}

function open(at) {
  if (at < 0 || at >= queries().length) return;
  change({ at: at + 1 });
  scrollTo(0, 0);
  draw();
  load();
}

// Only Enter ends a query. If the last grade did, an Enter out of habit would grade the next query unread.
function give(grade) {
  const keys = keysOf(drawn);
  if (!keys.length) return;
  arrivedAt = null;
  judgments.grade(drawn, [keys[cursor]], grade);
  const left = ungraded(drawn).map((key) => keys.indexOf(key));
  moveTo(left.find((at) => at > cursor) ?? left[0] ?? cursor + 1);
}

function finishQuery() {
  const isUnseen = !drawn || (arrivedAt && performance.now() - arrivedAt < GLANCE_MS);
  if (isUnseen) return;
  arrivedAt = performance.now();
  if (ungraded(drawn).length) judgments.grade(drawn, ungraded(drawn), 0);
  const next = nextToGrade();
  if (next) open(queries().indexOf(next));
  else $("verdict").focus();
}

function back() {
  if (cursor > 0) return moveTo(cursor - 1);
  if (place() === 0) return;
  open(place() - 1);
  moveTo(Infinity);
}

const KEYS = {
  0: () => give(0), 1: () => give(1), 2: () => give(2), Enter: finishQuery,
  ArrowUp: back, Backspace: back, ArrowDown: () => moveTo(cursor + 1), ArrowLeft: () => open(place() - 1), ArrowRight: () => open(place() + 1),
};

function edit() {
  isEditing = true;
  $("list").value = queries().join("\n");
  draw();
  $("list").focus();
}

// Rows that are pasted from a spreadsheet have tabs. The queries are then the first column that is not numbers.
function queriesIn(text) {
  const rows = text.split("\n").filter((line) => line.trim()).map((line) => line.split("\t"));
  if (!text.includes("\t")) return rows.flat();
  const hasWords = (_, at) => 2 * rows.filter((cells) => /\p{L}/u.test(cells[at] ?? "")).length > rows.length;
  const at = Math.max(0, rows[0]?.findIndex(hasWords));
  const isHeader = (cell, row) => row === 0 && /^(top |search )?(quer(y|ies)|terms?|keywords?)$/i.test(cell.trim());
  return rows.map((cells) => cells[at] ?? cells[0]).filter((cell, row) => !isHeader(cell, row));
}

// Starts on a list that is new or has changed.
export function begin() {
  change({ at: null, top: $("top").value });
  show();
}

export function start() {
  document.addEventListener("keydown", (event) => {
    const isForAControl = event.target.matches("input, select, textarea") || (event.key === "Enter" && event.target.matches("button"));
    if (view() !== "judge" || $("grading").hidden || isForAControl || event.ctrlKey || event.metaKey || event.altKey || !KEYS[event.key]) return;
    event.preventDefault();
    if (!event.repeat || event.key.startsWith("Arrow")) KEYS[event.key](); // a key that is held down would grade unread hits
  });
  $("pool").onclick = ({ target }) => {
    if (target.closest("li")) moveTo(target.closest("li").value);
    if (target.closest(".grade")) give(Number(target.closest(".grade").value));
  };
  $("list-form").onsubmit = (event) => {
    event.preventDefault();
    if (!asked.index) return say("problem", "Name the index to search.");
    judgments.setQueries(asked.index, queriesIn($("list").value));
    document.activeElement.blur();
    begin();
  };
  $("list").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("list-form").requestSubmit();
  });
  $("edit").onclick = edit;
  $("rest").onclick = finishQuery;
  $("previous").onclick = KEYS.ArrowLeft;
  $("next").onclick = KEYS.ArrowRight;
  judgments.onChange(() => (draw(), load()));
}

export function show() {
  const now = { index: state.get("index"), fusion: fusion(), top: top() };
  // The config or the index may have changed since the pools were loaded.
  [asked, pools, drawn, isEditing, arrivedAt] = [now, new Map(), null, false, null];
  $("top").value = top();
  const firstWithoutGrades = queries().findIndex((query) => !judgments.of(asked.index, query).length);
  open(state.has("at") ? place() : Math.max(0, firstWithoutGrades));
  draw();
  if (!queries().length && asked.index) $("list").focus();
}
