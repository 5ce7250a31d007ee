// Turns an answer that is no success into an error that says what happened, and what to do next.

import { bytes, count } from "./format.js";

// The server's words for the refusals that a user meets most, and ours. Its are for programmers.
const REWORDED = [
  [
    /is hard-finalized: it creates/,
    () =>
      "That cache is hard-finalized, and takes no more models. Choose another cache, or a new one.",
  ],
  [
    /is soft-finalized and does not hold/,
    () =>
      "That cache is soft-finalized, and this model has weights that it lacks. " +
      "Choose another cache, or a new one.",
  ],
  [
    /cache has no room for (\d+) more bytes.* max_bytes of (\d+)/,
    (needed, limit) =>
      `That cache is full: this needs ${bytes(needed)} more, and its limit is ${bytes(limit)}. ` +
      "Raise the limit, delete some models, or choose another cache.",
  ],
  [
    /key holds (\d+) bytes, and would hold (\d+), past its max_bytes of (\d+)/,
    (_, after, limit) =>
      `With this, your models would take ${bytes(after)}, and your key allows ${bytes(limit)}. ` +
      "Delete versions that you no longer need.",
  ],
  [
    /upload is past the key's max_bytes of (\d+)/,
    (limit) =>
      `This is more than the ${bytes(limit)} that your key allows. Ask for a higher limit.`,
  ],
  [
    /external file '(.*)': load it from a path/,
    (file) => `This ONNX file keeps its weights in ${file}. Choose the folder that holds both.`,
  ],
  [
    /or the option labels, names (\d+) labels, and its head has (\d+)/,
    (named, needed) =>
      `This adapter has ${needed} labels, and ${named} are named. Give it ${needed} under Labels.`,
  ],
  [
    /is (\d+) x (\d+) pixels, past the limit of (\d+)/,
    (width, height, limit) =>
      `A picture of ${width} × ${height} has more than the ${count(limit)} pixels that this ` +
      `server takes. Scale it down.`,
  ],
  [
    /name '(.*)' is held by the (\w+)/,
    (name, kind) => `The ${kind} ${name} has that name. Choose another name, or delete it first.`,
  ],
  [
    /^(\w+) '(.*)' exists, and the request was only to create/,
    (kind, name) => `The ${kind} ${name} exists already. Choose another name.`,
  ],
];

export function refusalOf(status, body) {
  const message = messageIn(body);
  return Object.assign(new Error(message ? reworded(message) : fromProxy(status)), { status });
}

/** The routes of OpenAI's and of Cohere's API have errors of their own shapes. */
function messageIn(body) {
  try {
    const { error, message } = JSON.parse(body);
    return error?.message ?? error ?? message;
  } catch {
    return null;
  }
}

function reworded(message) {
  for (const [pattern, reword] of REWORDED) {
    const match = pattern.exec(message);
    if (match) return reword(...match.slice(1));
  }
  return String(message).replace(/\b(\d{4,}) bytes\b/g, (_, size) => bytes(size));
}

function fromProxy(status) {
  if (status === 413) {
    return (
      "A proxy refused this as too large. Raise its limit, " +
      "which in nginx is client_max_body_size."
    );
  }
  if (status >= 500) return `A proxy answered with status ${status}: it cannot reach the server.`;
  return (
    "Something else answered in the server's place, such as a sign-in page. " +
    "Reload this page to see it."
  );
}
