// Draws the answers of the tasks: labels, entities, an order of documents, and likeness.

import { h, percentOf } from "../common/dom.js";
import { count, plural, sum } from "../common/format.js";

const SHOWN_LABELS = 8;
const SHOWN_VALUES = 6;
const COLOURS = 5;
const SHOWN_CHARACTERS = 200;

const fixed = (value) => Number(value).toFixed(3);

/** Most of a reranker's scores are tiny, and still differ. */
const score = (value) => (value && Math.abs(value) < 0.001 ? value.toExponential(1) : fixed(value));

function shortened(text) {
  const characters = [...text];
  return characters.length > SHOWN_CHARACTERS
    ? `${characters.slice(0, SHOWN_CHARACTERS).join("")}…`
    : text;
}

/** A list in which each item has its text, its score, and a bar as long as its part of `whole`. */
function bars(items, whole = 1) {
  const item = ([text, value]) =>
    h(
      "li",
      h("span", text),
      h("span.number", score(value)),
      h(
        "span.gauge",
        h(value < 0 ? "i.negative" : "i", { style: { width: percentOf(Math.abs(value), whole) } }),
      ),
    );
  return h("ol.scores", items.map(item));
}

/** The scores are probabilities, or a regression's plain numbers. */
export function labels({ labels, probs }) {
  const best = labels
    .map((label, index) => [h("bdi", label), probs[index]])
    .sort((a, b) => b[1] - a[1]);
  const shown = best.slice(0, SHOWN_LABELS);
  return [
    bars(shown, Math.max(1, ...shown.map(([, value]) => Math.abs(value)))),
    best.length > shown.length &&
      h("p.quiet", `These are the best ${shown.length} of ${count(best.length)} labels.`),
  ];
}

export function entities(text, found) {
  const characters = [...text]; // The offsets count code points, and a string counts UTF-16.
  const between = (start, end) => characters.slice(start, end).join("");
  const kinds = [...new Set(found.map(({ label }) => label))].sort();
  let at = 0;
  const pieces = found.map(({ label, score: value, start, end }) => {
    // Two tokens may each hold a part of one character.
    const [before, own] = [between(at, start), between(Math.max(at, start), end)];
    at = Math.max(at, end);
    const mark = `mark.colour${kinds.indexOf(label) % COLOURS}`;
    return [
      before,
      h(mark, h("span", own), h("small", h("bdi", label), ` ${Number(value).toFixed(2)}`)),
    ];
  });
  return [
    h("p.tagged", { dir: "auto" }, pieces, between(at)),
    !found.length && h("p.quiet", "It found no entity."),
  ];
}

export function ranking(documents, results) {
  const item = ({ index, relevance_score, truncated }) => [
    [
      h("bdi", shortened(documents[index])),
      h("span.quiet.line", `(document ${index + 1}${truncated ? ", read in part" : ""})`),
    ],
    relevance_score,
  ];
  return bars(results.map(item));
}

/** `first` has the embeddings of the model that this one is compared with, if any. */
export function likeness(names, data, first) {
  const vectors = data.map((item) => item.embedding);
  const pairs = names.flatMap((name, a) =>
    names
      .slice(a + 1)
      .map((other, n) => [
        [h("bdi.line", shortened(name)), h("bdi.line", shortened(other))],
        cosine(vectors[a], vectors[a + 1 + n]),
      ]),
  );
  const [vector] = vectors;
  const isComparable = first?.[0].embedding.length === vector.length;
  const agreement =
    isComparable && Math.min(...vectors.map((own, n) => cosine(own, first[n].embedding)));
  return [
    pairs.length > 0 && bars(pairs.sort((a, b) => b[1] - a[1])),
    h(
      "p.quiet",
      pairs.length
        ? "The score of a pair is the cosine of its vectors: 1 is alike, and 0 unrelated. "
        : "Give several to see how alike they are. ",
      `A vector has ${plural(vector.length, "number")}, ` +
        `and the first starts ${vector.slice(0, SHOWN_VALUES).map(fixed).join(", ")}.`,
      isComparable &&
        ` Each has a cosine of at least ${agreement.toFixed(4)} with the first model's.`,
    ),
  ];
}

function cosine(a, b) {
  const dot = (x, y) => sum([...x.keys()], (index) => x[index] * y[index]);
  return dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);
}
