// Imports queries and judgments, and exports judgments.

import { counted } from "./dom.js";
import * as judgments from "./judgments.js";
import { call } from "./proxy.js";

const MOST_BYTES = 1.4 * 2 ** 20; // in Base64, this fits into one call

function download(name, content) {
  const href = URL.createObjectURL(new Blob(content));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

const rows = (target) => judgments.all(target).map(({ query, index, id, grade, model }) => ({ query, index: index ?? undefined, doc_id: id, rating: grade, labelled_by_model: model }));

// This needs no proxy. A spreadsheet may cut a line at its commas, so what would then start a formula is escaped.
export function exportLines(target) {
  const escaped = (_, before, sign) => `${before}\\u00${sign.charCodeAt(0).toString(16)}`;
  download("judgments.jsonl", rows(target).map((row) => JSON.stringify(row).replace(/([,; ])([=+@-])/g, escaped) + "\n"));
}

export async function exportWorkbook(target) {
  const { data } = await call("workbook", { index: target, judgments: rows(target) });
  download("judgments.xlsx", [Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))]);
}

// Adds a file's queries to the list and its judgments to the browser's, and returns what to say of that.
export async function importFile(target, file) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is over 1.4 MiB. Give it to esfusion compare, or import a part of it.`);
  const data = btoa(Array.from(new Uint8Array(await file.arrayBuffer()), (byte) => String.fromCharCode(byte)).join(""));
  const read = await call("import", { index: target, name: file.name, data });
  const named = [...new Set(read.judgments.map((each) => each.index))].filter(Boolean);
  const others = named.filter((index) => index !== target && !read.indices.includes(index));
  const warning = `${file.name} has judgments about ${others[0]}, which is not part of ${target}.`;
  if (others.length && !confirm(`${warning} Import it all the same?`)) return `Nothing was imported: ${warning}`;
  const byIdAlone = others.length === named.length; // as in `compare`, for an index that has been rebuilt since
  const given = read.judgments.map((each) => (
    { query: judgments.tidy(each.query), index: byIdAlone ? null : each.index, id: each.doc_id, grade: each.rating, model: each.labelled_by_model ?? undefined }
  ));
  // One that names no index is about that id in any index.
  const rivals = ({ query, index, id }) => judgments.of(target, query).filter((old) => old.id === id && (old.index === index || !old.index || !index));
  const fresh = given.filter((each) => !rivals(each).length);
  const differing = given.filter((each) => rivals(each).some((old) => old.grade !== each.grade));
  const question = `${file.name} gives another grade to ${counted(differing.length, "hit")}. Take the file’s? Cancel keeps yours, and imports the rest.`;
  const taken = differing.length && confirm(question) ? differing : [];
  judgments.setQueries(target, [...judgments.queries(target), ...read.queries]);
  judgments.store(target, [...fresh, ...taken], taken.flatMap(rivals));
  return `Read ${counted(read.queries.length, "query", "queries")} and ${counted(given.length, "judgment")} from ${file.name}.`;
}
