// Numbers and names as people read them.

const NOTHING = "–";
const significant = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;

const PURPOSES = {
  embedding: "embeddings",
  sequence_classification: "classifier",
  token_classification: "tagger",
  image_classification: "picture classifier",
};

export const count = new Intl.NumberFormat("en").format;
export const amount = (value) => (Number.isFinite(value) ? significant(value) : NOTHING);
export const entries = (n) => plural(n, "entry", "entries");
export const plural = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;
export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

/** How the API names an operator or a model's version. */
export const labelOf = ({ name, version, kind }) =>
  kind === "operator" ? name : `${name}:${version}`;

/** What a row of the registrations is for, in a word or two. */
export function purposeOf({ kind, type, task, precision }) {
  const purpose = kind === "operator" ? type : (PURPOSES[task?.kind] ?? "tensors");
  return [isReranker(task) ? "reranker" : purpose, precision].filter(Boolean).join(", ");
}

export const isReranker = (task) =>
  task?.kind === "sequence_classification" && task.label_count === 1;

export function bytes(value) {
  if (value === null) return NOTHING;
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.max(
    0,
    units.findLastIndex((_, index) => value >= 1024 ** index),
  );
  return `${significant(value / 1024 ** power)} ${units[power]}`;
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return NOTHING;
  return seconds < 1 ? `${significant(seconds * 1000)} ms` : `${significant(seconds)} s`;
}

/** "a, b, c and 17 more". */
export function some(names, limit) {
  const rest = names.length - limit;
  return names.slice(0, limit).join(", ") + (rest > 0 ? ` and ${count(rest)} more` : "");
}
