// Which ranking leads on the queries that are done, and how to serve it. The proxy works both out.

import { $, counted, element, say } from "./dom.js";
import * as judgments from "./judgments.js";
import { RETRY_MS, call, described } from "./proxy.js";
import { drawSteps } from "./steps.js";

const CONFLICT = 409; // the proxy has other rankings now than those that were pooled

let judged = null, asking = new AbortController(); // it is aborted when the grades change

function row({ cells: [name, score, gain, , record, p], tone }) {
  const bar = Object.assign(element("progress", ""), { value: score, ariaHidden: true });
  const against = gain ? [element("div", tone, gain), element("div", "soft", `p ${p}`)] : [element("span", "soft", "today’s search")];
  const cells = [[score], against, [record]].map((cell) => element("td", "", ...cell));
  return element("tr", "", Object.assign(element("th", "", name, bar), { scope: "row" }), ...cells);
}

function draw({ headline, reasons = [], head: [, metric, gain, , record] = [], rows = [], steps = [] }) {
  say("headline", headline);
  $("reasons").replaceChildren(...reasons.map((reason) => element("li", "", reason)));
  $("standings").tHead.replaceChildren(element("tr", "", ...["Ranking", metric, gain, record].map((text) => element("th", "", text))));
  $("standings").tBodies[0].replaceChildren(...rows.map(row));
  $("standings").hidden = !rows.length;
  drawSteps($("serve-steps"), steps);
  $("serving").hidden = !steps.length;
}

async function ask(signal, isWhole, poolAgain) {
  if (signal.aborted) return;
  try {
    const answer = await call("verdict", judged.form, signal);
    say("counted", `After ${counted(judged.form.queries.length, "query", "queries")}`);
    draw({ ...answer, steps: isWhole ? answer.steps : [] });
  } catch (error) {
    if (signal.aborted) return;
    draw({ headline: described(error) });
    if (error.status === CONFLICT) poolAgain();
    if (error.mayPass) setTimeout(() => ask(signal, isWhole, poolAgain), RETRY_MS);
  }
}

// `pools` are those whose hits all have a grade.
export function show(asked, pools, isWhole, poolAgain) {
  $("early").hidden = isWhole || !pools.length;
  const queries = pools.map((pool) => ({ query: pool.query, rankings: pool.rankings, ...judgments.gradesOf(pool) }));
  const now = { form: { ...asked, queries }, isWhole };
  if (JSON.stringify(now) === JSON.stringify(judged)) return;
  asking.abort();
  [judged, asking] = [now, new AbortController()];
  if (pools.length) return ask(asking.signal, isWhole, poolAgain);
  say("counted", "");
  draw({ headline: "Grade one query’s hits to see it." });
}
