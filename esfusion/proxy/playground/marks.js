// The visitor's judgments: for each index, pairs of a query and the id of a relevant document.

const read = (index) => JSON.parse(localStorage.getItem(`esfusion marks ${index}`) ?? "[]");
const write = (index, pairs) => localStorage.setItem(`esfusion marks ${index}`, JSON.stringify(pairs));

export const relevant = (index, query) => new Set(read(index).filter(([text]) => text === query).map(([, id]) => id));

export const clear = (index) => write(index, []);

export function toggle(index, query, id) {
  const pairs = read(index), others = pairs.filter((pair) => pair[0] !== query || pair[1] !== id);
  write(index, others.length < pairs.length ? others : [...pairs, [query, id]]);
}

export function counts(index) {
  const pairs = read(index);
  return { hits: pairs.length, queries: new Set(pairs.map(([query]) => query)).size };
}

// JSON Lines keeps any text as it is. In a CSV, a query that starts with = would be a spreadsheet's formula.
export function download(index) {
  const lines = read(index).map(([query, id]) => JSON.stringify({ query, doc_id: id, rating: 1 }) + "\n");
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "judgments.jsonl" }).click();
  URL.revokeObjectURL(href);
}
