// Which ranking leads on the queries that are done, and the profile that is tuned on them. The proxy works both out.

import { $, counted, element, say } from "./dom.js";
import * as judgments from "./judgments.js";
import { RETRY_MS, call, described } from "./proxy.js";
import { drawSteps } from "./steps.js";

let judged = null, asking = new AbortController(); // it is aborted when the grades change

const signed = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(3)}`;

function row({ name, score, gain }) {
  const bar = Object.assign(element("progress", ""), { value: score, ariaHidden: true });
  const against = gain
    ? [element("div", gain.sure ? (gain.mean > 0 ? "up" : "behind") : "", signed(gain.mean)), element("div", "soft", gain.p)]
    : [element("span", "soft", "today’s search")];
  const cells = [[score.toFixed(3)], against, [gain ? `${gain.wins}–${gain.losses}` : ""]];
  return element("tr", "", Object.assign(element("th", "", name, bar), { scope: "row" }), ...cells.map((cell) => element("td", "", ...cell)));
}

async function ask(signal) {
  if (signal.aborted) return;
  try {
    const { headline, metric, rankings } = await call("verdict", judged, signal);
    say("headline", `After ${counted(judged.queries.length, "query", "queries")}: ${headline}`);
    $("metric").textContent = metric;
    $("standings").tBodies[0].replaceChildren(...rankings.map(row));
    $("standings").hidden = false;
  } catch (error) {
    if (signal.aborted) return;
    say("headline", described(error));
    $("standings").hidden = true;
    if (error.mayPass) setTimeout(() => ask(signal), RETRY_MS);
  }
}

async function tune() {
  const { signal } = asking;
  $("tune").disabled = true;
  say("tuned-verdict", "Tuning…");
  const { verdict, steps } = await call("tune", judged, signal).catch((error) => ({ verdict: error.message, steps: [] }));
  if (signal.aborted) return;
  say("tuned-verdict", verdict);
  drawSteps($("tuned-steps"), steps);
  $("tune").disabled = steps.length > 0;
}

// `pools` are those whose hits all have a grade.
export function show({ index, top }, pools, isWhole) {
  $("early").hidden = isWhole || !pools.length;
  const now = { index, top, queries: pools.map((pool) => ({ query: pool.query, rankings: pool.rankings, grades: judgments.gradesOf(pool) })) };
  if (JSON.stringify(now) === JSON.stringify(judged)) return;
  asking.abort();
  [judged, asking] = [now, new AbortController()];
  say("tuned-verdict", "It is fitted to your grades when the list is done.");
  drawSteps($("tuned-steps"), []);
  $("tune").disabled = !pools.length;
  if (pools.length) return ask(asking.signal);
  say("headline", "Grade one query’s hits to see it.");
  $("standings").hidden = true;
}

// The last query is done.
export function finish() {
  if (!$("tune").disabled) tune();
  $("verdict").focus();
}

export function start() {
  $("tune").onclick = tune;
}
