// What a model can be asked on texts or pictures. Each task has its `fields`, the `route` that
// answers, the `body` that it makes of the fields' values, and how to `show` an answer.

import { field, textArea } from "../common/dialog.js";
import { isReranker } from "../common/format.js";
import { entities, labels, likeness, ranking } from "./answers.js";

const MOST_COMPARED = 10;

const text = (label, example) => textArea(label, "text", example, { required: true });
const pictures = (label, multiple) =>
  field(label, {
    type: "file",
    name: "pictures",
    accept: "image/png,image/jpeg,image/webp",
    multiple,
    required: true,
  });

function lines(text) {
  const found = text.split("\n").filter((line) => line.trim());
  if (!found.length) throw new Error("Type at least one line.");
  return found;
}

function few(inputs) {
  if (inputs.length > MOST_COMPARED) throw new Error(`Compare at most ${MOST_COMPARED} at a time.`);
  return inputs;
}

const CLASSIFY = {
  title: "Classify a text",
  fields: () => [
    text("Text", "The parcel came a day early, and I love it."),
    textArea("A second text, if the model was trained on pairs", "pair", "", { rows: 1 }),
  ],
  route: "classify",
  body: ({ text, pair }) => ({ input: pair ? { text, text_pair: pair } : text }),
  show: ({ data }) => labels(data[0]),
};

const TAG = {
  title: "Find the entities in a text",
  fields: () => text("Text", "Marie Curie moved from Warsaw to Paris."),
  route: "classify",
  body: ({ text }) => ({ input: text }),
  show: ({ data }, { text }) => entities(text, data[0].entities),
};

const RERANK = {
  title: "Order documents by a query",
  fields: () => [
    textArea("Query", "query", "How do I reset my password?", { rows: 1, required: true }),
    text(
      "Documents, one on each line",
      "Our office is closed on Sundays.\n" +
        "Invoices are sent on the first of the month.\n" +
        "To reset your password, follow the link at sign-in.",
    ),
  ],
  route: "rerank",
  body: ({ query, text }) => ({ query, documents: lines(text) }),
  show: ({ results }, { text }) => ranking(lines(text), results),
};

const EMBED = {
  title: "See how alike texts are",
  fields: () =>
    text(
      "Texts, one on each line",
      "I was charged twice.\nThere are two payments on my card.\nThe app crashes at start.",
    ),
  route: "embeddings",
  body: ({ text }) => ({ input: few(lines(text)) }),
  show: ({ data }, { text }, first) => likeness(lines(text), data, first?.data),
};

const CLASSIFY_PICTURE = {
  title: "Classify a picture",
  fields: () => pictures("Picture", false),
  route: "classify",
  body: ({ pictures }) => ({ input: { image: pictures[0] } }),
  show: CLASSIFY.show,
};

const EMBED_PICTURES = {
  title: "See how alike pictures are",
  fields: () => pictures("Pictures", true),
  route: "embeddings",
  body: ({ pictures }) => ({ input: few(pictures).map((image) => ({ image })) }),
  show: ({ data }, { pictures }, first) =>
    likeness(
      pictures.map((file) => file.name),
      data,
      first?.data,
    ),
};

/** `task` is as in a row of the registrations. The likeliest use comes first. */
export function tasksOf(task) {
  if (!task) return [];
  if (task.takes_pictures) return [task.kind === "embedding" ? EMBED_PICTURES : CLASSIFY_PICTURE];
  if (isReranker(task)) return [RERANK, CLASSIFY];
  return [{ embedding: EMBED, token_classification: TAG }[task.kind] ?? CLASSIFY];
}
