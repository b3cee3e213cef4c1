// The URL's fragment is the state, so a query never reaches an access log.

export const SLIDERS = ["k", "lexical", "vector", "depth"];
export const SETTINGS = ["profile", "method", "normalize", ...SLIDERS];
const SAVING_MS = 100; // browsers limit how often a page may change its URL

export let state;
let saving, savedAt = 0;

export function readUrl() {
  clearTimeout(saving);
  state = new URLSearchParams(location.hash.slice(1));
}

function save() {
  savedAt = performance.now();
  history.replaceState(null, "", `#${state}`);
}

export function change(values) {
  for (const [key, value] of Object.entries(values)) value ? state.set(key, value) : state.delete(key);
  clearTimeout(saving);
  if (performance.now() - savedAt > SAVING_MS) save();
  else saving = setTimeout(save, SAVING_MS);
}

// A change that Back undoes.
export function visit(values) {
  save();
  history.pushState(null, "");
  change(values);
  save();
}

export function fusion() {
  const read = (key) => (SLIDERS.includes(key) ? Number(state.get(key)) : state.get(key));
  const { lexical, vector, ...rest } = Object.fromEntries(SETTINGS.filter((key) => state.has(key)).map((key) => [key, read(key)]));
  return lexical === undefined && vector === undefined ? rest : { ...rest, weights: [lexical ?? 1, vector ?? 1] };
}

export const view = () => (["judge", "judgments"].includes(state.get("view")) ? state.get("view") : "explore");

// How many hits of each ranking are judged.
export const top = () => (state.get("top") === "10" ? 10 : 5);
