// The URL's fragment is the state, so a query never reaches an access log. Each change asks the server again.

import { columns, element, trace } from "./columns.js";
import * as marks from "./marks.js";

const $ = (id) => document.getElementById(id);
const SLIDERS = ["k", "lexical", "vector", "depth"];
const SETTINGS = ["profile", "method", "normalize", ...SLIDERS];
const TYPING_MS = 200, PATIENCE_MS = 250;

let state, answer = null, format = "yaml", firstIndex = "";
let asked = 0, shown = 0, busy = false, due = false, typing, saving;

async function call(route, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  // A page that was opened with a password in its URL may not fetch a relative one.
  const response = await fetch(`${location.origin}${location.pathname}/${route}`, options).catch(() => {
    throw new Error("The proxy does not answer. Is it still running?");
  });
  const data = await response.json().catch(() => null);
  if (!response.ok || !data) throw new Error(data?.error?.reason ?? `The search failed with status ${response.status}.`);
  return data;
}

function complain(text) {
  Object.assign($("problem"), { textContent: text, hidden: !text });
}

function change(values) {
  for (const [key, value] of Object.entries(values)) value ? state.set(key, value) : state.delete(key);
  clearTimeout(saving); // browsers limit how often a page may do this
  saving = setTimeout(() => history.replaceState(null, "", `#${state}`), 100);
}

function fusion() {
  const read = (key) => (SLIDERS.includes(key) ? Number(state.get(key)) : state.get(key));
  const { lexical, vector, ...rest } = Object.fromEntries(SETTINGS.filter((key) => state.has(key)).map((key) => [key, read(key)]));
  return lexical === undefined && vector === undefined ? rest : { ...rest, weights: [lexical ?? 1, vector ?? 1] };
}

// A drag sends one search at a time, unless that one is slow. An answer never replaces a newer one.
async function search() {
  due = busy;
  if (busy) return;
  const turn = ++asked, query = state.get("q")?.trim(), index = state.get("index");
  let got = null, problem = "";
  if (query && index) {
    busy = true;
    const reply = call("search", { index, query, fusion: fusion(), native: state.has("native") });
    Promise.race([reply.catch(() => {}), new Promise((done) => setTimeout(done, PATIENCE_MS))]).then(() => {
      busy = false;
      if (due) search();
    });
    got = await reply.catch((error) => ((problem = error.message), null));
  } else if (query) {
    problem = "Name the index to search.";
  }
  if (turn < shown) return;
  [shown, answer] = [turn, got];
  complain(problem);
  $("hint").hidden = Boolean(query);
  $("controls").hidden = !query; // only an answer says where they stand
  $("results").hidden = $("take").hidden = !answer;
  if (answer) draw(turn === asked && !due);
}

function showSlider(id, value) {
  $(id).max = Math.max($(id).max, value);
  $(id).value = value;
  document.querySelector(`output[for=${id}]`).value = Number(Number(value).toFixed(3));
}

function draw(latest) {
  const { setting } = answer;
  if (latest) { // an older answer would pull a slider from under the pointer
    $("method").value = setting.choice;
    $("normalize").value = setting.normalize;
    $("normalize").disabled = !setting.reads_scores;
    $("k").disabled = !setting.reads_k;
    for (const id of SLIDERS) showSlider(id, setting[id]);
  }
  const focused = document.activeElement.closest(".hit"), list = focused?.closest(".column").dataset.list;
  $("columns").replaceChildren(...columns(answer));
  if (focused) hitsIn(list).find((hit) => hit.dataset.key === focused.dataset.key)?.querySelector("summary").focus();
  showOpen();
  showMarks();
  showSnippet();
}

const hitsIn = (list) => [...document.querySelectorAll(`.column.${list} .hit`)];

function showOpen() {
  for (const column of $("columns").children) {
    for (const hit of hitsIn(column.dataset.list)) {
      hit.firstChild.open = hit.dataset.key === state.get("open") && column.dataset.list === state.get("in");
    }
  }
  trace(answer, state.get("open"));
}

function showMarks() {
  const relevant = marks.relevant(answer.index, answer.query), { hits, queries } = marks.counts(answer.index);
  for (const mark of document.querySelectorAll(".mark")) {
    Object.assign(mark, { ariaPressed: relevant.has(mark.value), textContent: relevant.has(mark.value) ? "★" : "☆" });
  }
  $("marked").textContent = `${hits} ${hits === 1 ? "hit" : "hits"} marked, for ${queries} ${queries === 1 ? "query" : "queries"}`;
  $("export").disabled = $("forget").disabled = !hits;
}

function showSnippet() {
  for (const button of $("formats").children) button.ariaPressed = button.value === format;
  $("snippet").textContent = answer.snippets[format];
  $("copied").textContent = "";
}

function readUrl() {
  state = new URLSearchParams(location.hash.slice(1));
  if (!state.has("index") && firstIndex) state.set("index", firstIndex);
  $("query").value = state.get("q") ?? "";
  $("index").value = state.get("index") ?? "";
  $("native").checked = state.has("native");
  for (const id of SLIDERS) showSlider(id, state.get(id) ?? $(id).defaultValue);
  search();
}

function listenToControls() {
  const set = (values) => (change(values), search());
  const ask = () => (clearTimeout(typing), set({ q: $("query").value, index: $("index").value.trim() }));
  $("ask").onsubmit = (event) => (event.preventDefault(), ask());
  $("index").onchange = ask;
  $("query").oninput = () => (clearTimeout(typing), (typing = setTimeout(ask, TYPING_MS)));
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
  $("copy").onclick = async () => {
    try {
      await navigator.clipboard.writeText($("snippet").textContent);
      $("copied").textContent = "Copied";
    } catch { // browsers keep the clipboard from a plain HTTP page that is not on loopback
      getSelection().selectAllChildren($("snippet"));
      $("copied").textContent = "Selected: press Ctrl-C or ⌘C";
    }
  };
  $("export").onclick = () => marks.download(answer.index);
  $("forget").onclick = () => confirm(`Clear every mark for ${answer.index}?`) && (marks.clear(answer.index), showMarks());
  window.onhashchange = readUrl;
  document.onkeydown = (event) => {
    if (event.key !== "/" || event.target.matches("#query, #index") || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    $("query").focus();
    $("query").select();
  };
}

function listenToHits() {
  const follow = ({ target }) => trace(answer, target.closest("[data-key]")?.dataset.key ?? state.get("open"));
  for (const type of ["pointerover", "focusin", "pointerleave"]) $("columns").addEventListener(type, (event) => answer && follow(event));
  $("columns").onclick = (event) => {
    const hit = event.target.closest(".hit");
    if (event.target.matches(".mark")) {
      marks.toggle(answer.index, answer.query, event.target.value);
      showMarks();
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
      const hits = other ? hitsIn(other.dataset.list) : [];
      return hits.find((each) => each.dataset.key === hit.dataset.key) ?? hits[hitsIn(column.dataset.list).indexOf(hit)] ?? hits.at(-1);
    };
    const next = { ArrowUp: hit.previousSibling, ArrowDown: hit.nextSibling, ArrowLeft: across(column.previousSibling), ArrowRight: across(column.nextSibling) }[event.key];
    if (next) event.preventDefault();
    next?.querySelector("summary").focus();
  };
}

async function start() {
  const setup = await call("setup");
  $("no-rule").hidden = setup.indices.length > 0;
  if (!setup.indices.length) return;
  const named = setup.indices.filter((index) => !/[*?[]/.test(index));
  firstIndex = named[0];
  $("indices").append(...named.map((index) => new Option(index)));
  $("index").placeholder = setup.indices.join(", ");
  const group = (label, kind, names) => Object.assign(element("optgroup", "", ...names.map((name) => new Option(name, `${kind}:${name}`))), { label });
  $("method").append(group("Profiles", "profile", setup.profiles), group("Methods", "method", setup.methods));
  $("normalize").append(...setup.normalizers.map((name) => new Option(name)));
  $("ask").hidden = false;
  listenToControls();
  listenToHits();
  readUrl();
  $(state.has("index") ? "query" : "index").focus();
}

start().catch((error) => complain(error.message));
