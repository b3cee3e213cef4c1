// What the browser keeps for each target, which is the index, alias or pattern that was searched: a list of queries, and
// judgments. Each judgment has an entry of its own, so that two tabs never write over each other's.

const GRADE = "esfusion grade ", QUERIES = "esfusion queries ", OLD_STARS = "esfusion marks ";
const MOST_QUERIES = 500;

const listeners = [];
let cache = null; // target, then query, to its judgments

// As the readers of `compare` do, so that queries which look alike are one.
export const tidy = (text) => text.normalize("NFC").trim().split(/\s+/).join(" ");

const entryOf = (target, { query, index, id }) => GRADE + JSON.stringify([target, query, index, id]);
const entries = (prefix) => Object.keys(localStorage).filter((name) => name.startsWith(prefix)).sort();

function changed() {
  cache = null;
  for (const listener of listeners) listener();
}

export const onChange = (listener) => listeners.push(listener);
addEventListener("storage", changed);

// esfusion 0.1.0 kept a list of pairs of a query and an id. They become grades of 1 that name no index.
function takeOverOldStars() {
  for (const name of entries(OLD_STARS)) {
    for (const [query, id] of JSON.parse(localStorage.getItem(name))) {
      const entry = entryOf(name.slice(OLD_STARS.length), { query: tidy(query), index: null, id });
      if (!localStorage.getItem(entry)) localStorage.setItem(entry, JSON.stringify({ grade: 1 }));
    }
    localStorage.removeItem(name);
  }
}

function read() {
  if (cache) return cache;
  takeOverOldStars();
  cache = new Map();
  for (const name of entries(GRADE)) {
    const [target, query, index, id] = JSON.parse(name.slice(GRADE.length));
    const byQuery = cache.get(target) ?? cache.set(target, new Map()).get(target);
    (byQuery.get(query) ?? byQuery.set(query, []).get(query)).push({ query, index, id, ...JSON.parse(localStorage.getItem(name)) });
  }
  return cache;
}

export const targets = () => [...read().keys()];
export const byQuery = (target) => read().get(target) ?? new Map();
export const all = (target) => [...byQuery(target).values()].flat();
export const of = (target, query) => byQuery(target).get(tidy(query)) ?? [];

// Returns the judgments that are about a hit of an answer: the one that names its index, then any that name none or the alias.
function about(answer, key) {
  const { index, id } = answer.documents[key], sameId = of(answer.index, answer.query).filter((each) => each.id === id);
  return [...new Set([index, answer.index, null])].flatMap((name) => sameId.filter((each) => each.index === name));
}

export const gradeOf = (answer, key) => about(answer, key)[0]?.grade;

// Returns every grade of an answer's query by the document's key, and the model of each that is model-labelled.
export function gradesOf(answer) {
  const keys = Object.keys(answer.documents), used = new Set(keys.flatMap((key) => about(answer, key)));
  const keyOf = ({ index, id }) => JSON.stringify([index === answer.index ? null : index, id]);
  const others = of(answer.index, answer.query).filter((each) => !used.has(each));
  const keyed = [...others.map((each) => [keyOf(each), each]), ...keys.map((key) => [key, about(answer, key)[0]])];
  const pick = (name) => Object.fromEntries(keyed.map(([key, each]) => [key, each[name]]));
  return { grades: pick("grade"), models: pick("model") };
}

// Stores judgments, and then removes those that they replace. If the storage is full, nothing is lost.
export function store(target, judgments, replaced = []) {
  try {
    for (const each of judgments) localStorage.setItem(entryOf(target, each), JSON.stringify({ grade: each.grade, title: each.title, model: each.model }));
    const kept = new Set(judgments.map((each) => entryOf(target, each)));
    for (const each of replaced) if (!kept.has(entryOf(target, each))) localStorage.removeItem(entryOf(target, each));
  } catch (error) {
    throw new Error(`This browser cannot keep more judgments. Export them, and clear some. ${error.message}`);
  } finally {
    changed();
  }
}

export const remove = (target, judgments) => store(target, [], judgments);

// A name leads to another index when its documents are loaded again, and the judgments move with it.
export function followAlias({ index: target, indices }) {
  const named = all(target).filter((each) => each.index !== null), before = new Set(named.map((each) => each.index));
  const hasMoved = !/[*,]/.test(target) && indices.length === 1 && before.size === 1 && !before.has(indices[0]);
  if (hasMoved) store(target, named.map((each) => ({ ...each, index: indices[0] })), named);
}

// Gives hits of an answer a grade, or with null takes theirs away.
export function grade(answer, keys, value) {
  const judgment = ({ index, id, title }) => ({ query: tidy(answer.query), index, id, grade: value, title: title.replace(/(?<=^.{100}).+/su, "…") });
  const judgments = value === null ? [] : keys.map((key) => judgment(answer.documents[key]));
  store(answer.index, judgments, keys.flatMap((key) => about(answer, key)));
}

export const queries = (target) => JSON.parse(localStorage.getItem(QUERIES + target) ?? "[]");

export function setQueries(target, texts) {
  const distinct = [...new Set(texts.map(tidy))].filter(Boolean);
  if (distinct.length > MOST_QUERIES) throw new Error(`The list would have ${distinct.length} queries, and may have ${MOST_QUERIES}.`);
  localStorage.setItem(QUERIES + target, JSON.stringify(distinct));
  changed();
}
