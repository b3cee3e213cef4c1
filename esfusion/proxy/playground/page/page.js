// Starts the page, and shows the view that the URL names.

import { $, say } from "./dom.js";
import * as explore from "./explore.js";
import { exportLines, importFile } from "./files.js";
import * as judge from "./judge.js";
import * as judgments from "./judgments.js";
import * as listing from "./listing.js";
import { RETRY_MS, call, described, pause } from "./proxy.js";
import { change, readUrl, state, view, visit } from "./state.js";

const VIEWS = { explore, judge, judgments: listing };

let setup = null; // what the proxy offers this visitor

const isNamed = (index) => !/[*?[]/.test(index);

function showCount() {
  const count = judgments.all(state.get("index")).length;
  $("count").textContent = count || "";
  $("export").disabled = !count;
}

// Judgments are in the browser, so they can be listed and exported while the cluster is down.
function show() {
  const canSearch = Boolean(setup?.indices.length), isUsable = canSearch || view() === "judgments";
  if (setup && !state.has("index")) change({ index: setup.indices.find(isNamed) });
  $("index").value = state.get("index") ?? "";
  for (const tab of $("views").children) tab.ariaCurrent = tab.value === view() ? "page" : null;
  for (const name in VIEWS) $(name).hidden = !isUsable || name !== view();
  $("no-rule").hidden = isUsable || !setup;
  say("problem", "");
  say("notice", "");
  showCount();
  if (isUsable) VIEWS[view()].show();
}

async function importChosenFile() {
  const [file] = $("file").files;
  $("file").value = ""; // so that the same file can be chosen again
  if (!state.has("index")) return say("problem", "Name the index that the file is about.");
  say("problem", "");
  say("notice", `Reading ${file.name}…`);
  say("notice", await importFile(state.get("index"), file).finally(() => say("notice", "")));
  if (view() === "judge") judge.begin();
}

function listen() {
  $("views").onclick = ({ target }) => {
    if (!target.closest("button")) return;
    visit({ view: target.closest("button").value });
    show();
  };
  $("index").onchange = () => {
    visit({ index: $("index").value.trim(), at: null, q: view() === "explore" ? $("query").value : state.get("q") });
    show();
  };
  $("export").onclick = () => exportLines(state.get("index"));
  for (const id of ["import", "import-list"]) $(id).onclick = () => $("file").click();
  $("file").onchange = importChosenFile;
  judgments.onChange(showCount);
  listing.start();
  window.onhashchange = () => (readUrl(), show());
  addEventListener("error", (event) => say("problem", event.error?.message ?? event.message));
  addEventListener("unhandledrejection", (event) => say("problem", event.reason.message));
}

// Another proxy, such as the demo's, may have had this address, and left its index in the URL.
function forgetOtherIndex() {
  const isOffered = (name) => setup.indices.some((each) => each === name || !isNamed(each));
  if (setup.indices.length && view() !== "judgments" && !state.get("index")?.split(",").every(isOffered)) change({ index: null });
}

async function connect() {
  while (!setup) {
    try {
      setup = await call("setup");
    } catch (error) {
      say("connecting", described(error));
      if (view() === "judgments" && !state.has("index")) (change({ index: judgments.targets()[0] }), show());
      if (!error.mayPass) return;
      await pause(RETRY_MS);
    }
  }
  say("connecting", "");
  forgetOtherIndex();
  $("indices").append(...[...new Set([...setup.indices.filter(isNamed), ...judgments.targets()])].map((index) => new Option(index)));
  $("index").placeholder = setup.indices.join(", ");
  if (setup.indices.length) [explore, judge].forEach((each) => each.start(setup));
  show();
  if (view() === "explore") $(state.has("index") ? "query" : "index").focus();
}

readUrl();
listen();
show();
connect();
