// One query's rankings side by side. Each change of a control asks the proxy again.

import { columns, trace } from "./columns.js";
import { $, element, say } from "./dom.js";
import * as judgments from "./judgments.js";
import { RETRY_MS, call, described, pause } from "./proxy.js";
import { SETTINGS, SLIDERS, change, fusion, state, view, visit } from "./state.js";
import { drawSteps } from "./steps.js";

const TYPING_MS = 200, PATIENCE_MS = 250;
const narrow = matchMedia("(max-width: 860px)");

let answer = null, format = "yaml", isDraft = false;
let asked = 0, shown = 0, busy = false, due = false, typing, retrying;

// Until the latest search is answered, what is on the page is about another one, and nothing may act on it.
function showWaiting(isWaiting) {
  $("results").inert = isWaiting;
  $("waiting").hidden = !isWaiting;
}

// A drag sends one search at a time, unless that one is slow. An answer never replaces a newer one.
async function search(isRetry = false) {
  clearTimeout(retrying);
  if (view() !== "explore") return;
  if (!isRetry) showWaiting(true);
  due = busy;
  if (busy) return;
  const turn = ++asked, query = state.get("q")?.trim(), index = state.get("index");
  let got = null, error = null;
  if (query && index) {
    busy = true;
    const reply = call("search", { index, query, fusion: fusion(), native: state.has("native") });
    Promise.race([reply.catch(() => {}), pause(PATIENCE_MS)]).then(() => {
      busy = false;
      if (due) search();
    });
    got = await reply.catch((caught) => ((error = caught), null));
  } else if (query) {
    error = new Error("Name the index to search.");
  }
  if (turn < shown || view() !== "explore") return;
  if (got) judgments.followAlias(got);
  const isNew = !isRetry || JSON.stringify(got?.problems) !== JSON.stringify(answer?.problems), isLatest = turn === asked && !due;
  [shown, answer] = [turn, isNew ? got : answer];
  if (isLatest) showWaiting(false);
  if (isLatest && (error?.mayPass || Object.keys(got?.problems ?? {}).length)) retrying = setTimeout(search, RETRY_MS, true);
  say("problem", error ? described(error) : "");
  $("hint").hidden = Boolean(query);
  $("controls").hidden = !query; // only an answer says where they stand
  $("results").hidden = !answer;
  if (answer && isLatest) showControls(answer.setting); // an older answer would pull a slider from under the pointer
  if (isNew) draw();
}

function showSlider(id, value) {
  $(id).max = Math.max($(id).max, value);
  $(id).value = value;
  document.querySelector(`output[for=${id}]`).value = Number(Number(value).toFixed(3));
}

function showControls(setting) {
  $("method").value = setting.choice;
  $("method").value ||= ""; // the rule's profile may fuse nothing
  $("normalize").value = setting.normalize;
  $("normalize").disabled = !setting.reads_scores;
  $("k").disabled = !setting.reads_k;
  for (const id of SLIDERS) showSlider(id, setting[id]);
}

function draw() {
  if (!answer) return;
  const drawn = columns(answer), isFused = (column) => column.dataset.list === "fused";
  // One above the other, the fused list comes first. It is moved here and not by CSS, so that Tab follows the screen.
  $("columns").replaceChildren(...(narrow.matches ? drawn.toSorted((one, other) => isFused(other) - isFused(one)) : drawn));
  showOpen();
  showMarks();
  showSnippet();
}

const hitsIn = (column) => [...(column?.querySelectorAll(".hit") ?? [])];

function showOpen() {
  for (const column of $("columns").children) {
    for (const hit of hitsIn(column)) {
      hit.firstChild.open = hit.dataset.key === state.get("open") && column.dataset.list === state.get("in");
    }
  }
  trace(answer, state.get("open"));
}

function showMarks() {
  for (const hit of answer ? hitsIn($("columns")) : []) {
    const isRelevant = judgments.gradeOf(answer, hit.dataset.key) > 0;
    Object.assign(hit.querySelector(".mark"), { ariaPressed: isRelevant, textContent: isRelevant ? "★" : "☆" });
  }
}

function showSnippet() {
  for (const button of $("formats").children) button.ariaPressed = button.value === format;
  drawSteps($("snippet"), answer.snippets[format]);
}

// Each query is a step for Back, but the letters on the way to it are not.
function ask(isTyping) {
  clearTimeout(typing);
  const q = $("query").value, before = state.get("q") ?? "";
  (q === before || (isDraft && q.startsWith(before)) ? change : visit)({ q });
  isDraft = isTyping;
  search();
}

function listenToControls() {
  const set = (values) => (change(values), search());
  $("ask").onsubmit = (event) => (event.preventDefault(), ask(false));
  $("query").oninput = () => {
    clearTimeout(retrying);
    showWaiting(true);
    clearTimeout(typing);
    typing = setTimeout(() => ask(true), TYPING_MS);
  };
  $("method").onchange = () => {
    const [, kind, name] = $("method").value.match(/(\w+):(.*)/s);
    set({ profile: null, method: null, normalize: null, k: null, [kind]: name });
  };
  $("normalize").onchange = () => set({ normalize: $("normalize").value });
  for (const id of SLIDERS) {
    $(id).oninput = () => {
      showSlider(id, $(id).value);
      const together = id === "lexical" || id === "vector" ? ["lexical", "vector"] : [id];
      set(Object.fromEntries(together.map((each) => [each, document.querySelector(`output[for=${each}]`).value])));
    };
  }
  $("native").onchange = () => set({ native: $("native").checked && "1" });
  $("reset").onclick = () => set(Object.fromEntries(SETTINGS.map((key) => [key, null])));
  $("formats").onclick = ({ target }) => ((format = target.value ?? format), showSnippet());
  document.addEventListener("keydown", (event) => {
    if (view() !== "explore" || event.key !== "/" || event.target.matches("#query, #index") || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    $("query").focus();
    $("query").select();
  });
}

function listenToHits() {
  const follow = ({ target }) => trace(answer, target.closest("[data-key]")?.dataset.key ?? state.get("open"));
  for (const type of ["pointerover", "focusin", "pointerleave"]) $("columns").addEventListener(type, (event) => answer && follow(event));
  // Tab stops once in each column, at the hit that was last in focus.
  $("columns").addEventListener("focusin", ({ target }) => {
    for (const hit of hitsIn(target.closest(".column"))) hit.querySelector("summary").tabIndex = hit.contains(target) ? 0 : -1;
  });
  $("columns").onclick = (event) => {
    const hit = event.target.closest(".hit");
    if (event.target.matches(".mark")) {
      judgments.grade(answer, [hit.dataset.key], event.target.ariaPressed === "true" ? null : 1);
    } else if (event.target.closest("summary")) {
      event.preventDefault();
      change(hit.firstChild.open ? { open: null, in: null } : { open: hit.dataset.key, in: hit.closest(".column").dataset.list });
      showOpen();
    }
  };
  $("columns").onkeydown = (event) => {
    const hit = event.target.closest(".hit"), column = hit?.closest(".column");
    if (!hit || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key.toLowerCase() === "r") return hit.querySelector(".mark").click();
    // Sideways goes to the same document if that column shows it, else to the same rank.
    const across = (other) => {
      const hits = hitsIn(other);
      return hits.find((each) => each.dataset.key === hit.dataset.key) ?? hits[hitsIn(column).indexOf(hit)] ?? hits.at(-1);
    };
    const next = { ArrowUp: hit.previousSibling, ArrowDown: hit.nextSibling, ArrowLeft: across(column.previousSibling), ArrowRight: across(column.nextSibling) }[event.key];
    if (next) event.preventDefault();
    next?.querySelector("summary").focus();
  };
}

export function start(setup) {
  const group = (label, kind, names) => Object.assign(element("optgroup", "", ...names.map((name) => new Option(name, `${kind}:${name}`))), { label });
  $("method").append(group("Profiles", "profile", setup.profiles), group("Methods", "method", setup.methods));
  $("normalize").append(...setup.normalizers.map((name) => new Option(name)));
  listenToControls();
  listenToHits();
  judgments.onChange(showMarks);
  narrow.onchange = draw;
}

export function show() {
  clearTimeout(typing);
  isDraft = false;
  $("query").value = state.get("q") ?? "";
  $("native").checked = state.has("native");
  for (const id of SLIDERS) showSlider(id, state.get(id) ?? $(id).defaultValue);
  search();
}
