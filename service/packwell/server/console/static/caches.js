// The table of caches, and the dialogs that change one.

import { change, ONLY_CREATE } from "./access.js";
import { get } from "./api.js";
import { choice, confirm, field, NAME, openDialog } from "./dialog.js";
import { action, badge, h, table } from "./dom.js";
import { bytes, count, entries } from "./format.js";

const COUNTERS = ["Entries", "Hits", "Misses", "Rejected", "Restored", "Rebuilt"];
const ALARMING = ["Rejected", "Rebuilt"];
const TONES = { open: "good", soft: "warm", hard: "plain" };
const MIB = 2 ** 20;

export function caches(listed) {
  const numbers = ["Stored", "Unused", "Saved", ...COUNTERS, ""].map((text) => `${text}#`);
  return table(["Name", "State", ...numbers], listed.map(row));
}

function row(cache) {
  const button = (name, label) =>
    action(name, cache.name, label, ".link.change", { "aria-label": `${label} ${cache.name}` });
  return [
    h("b", cache.name),
    badge(cache.state, TONES[cache.state]),
    bytes(cache.bytes) + (cache.max_bytes === null ? "" : ` of ${bytes(cache.max_bytes)}`),
    bytes(cache.unused_bytes),
    bytes(cache.bytes_saved_total),
    ...COUNTERS.map((counter) => {
      const value = cache[counter.toLowerCase()];
      return h(value && ALARMING.includes(counter) ? "b.alarm" : "span", count(value));
    }),
    [
      button("limitCache", "Limit"),
      cache.unused_entries > 0 && button("pruneCache", "Prune"),
      cache.state !== "hard" && button("finalizeCache", "Finalize"),
      button("deleteCache", "Delete"),
    ],
  ];
}

const pathOf = (name) => `api/v1/caches/${name}`;
const unused = (cache) => `${entries(cache.unused_entries)} of ${bytes(cache.unused_bytes)}`;

const limitField = (value = "") =>
  field("Size limit in MiB (empty for none)", {
    name: "limit",
    type: "number",
    min: 0,
    step: "any",
    value,
  });
const limitBody = (limit) => JSON.stringify({ max_bytes: limit ? Math.round(limit * MIB) : null });

export const createCache = (name, limit) =>
  change("PUT", pathOf(name), { body: limitBody(limit), headers: ONLY_CREATE });

/** A dialog tells how the cache is now, and not how the table last showed it. */
const onCurrent = (open) => async (name) => {
  const cache = (await get("api/v1/overview")).caches.find((each) => each.name === name);
  if (!cache) throw new Error(`The cache ${name} has been deleted.`);
  return open(cache, name);
};

const create = () =>
  openDialog({
    title: "New cache",
    content: [
      field("Name", { name: "cache", ...NAME }),
      limitField(),
      h("p.quiet", "Weights are shared within a cache, and not between caches."),
    ],
    button: "Create",
    async perform({ cache, limit }) {
      return `Created the cache ${(await createCache(cache.value.trim(), limit.value)).name}.`;
    },
  });

const limit = (cache, name) =>
  openDialog({
    title: `Limit ${name}`,
    content: [
      limitField(cache.max_bytes === null ? "" : cache.max_bytes / MIB),
      h("p", `It holds ${bytes(cache.bytes)}. At the limit, new weights are refused.`),
      cache.unused_entries > 0 && h("p", `Before that, its unused ${unused(cache)} may go.`),
    ],
    button: "Set the limit",
    async perform(fields) {
      const made = await change("PUT", pathOf(name), { body: limitBody(fields.limit.value) });
      const bound = made.max_bytes === null ? "no limit" : `a limit of ${bytes(made.max_bytes)}`;
      return `The cache ${name} has ${bound}.`;
    },
  });

const prune = (cache, name) =>
  confirm(`Prune ${name}`, `This deletes ${unused(cache)} that nothing uses.`, "Prune", async () => {
    const { bytes: left } = await change("POST", `${pathOf(name)}/prune`);
    return `Pruned the cache ${name}. It holds ${bytes(left)}.`;
  });

function remove(cache, name) {
  const consequence = [
    `This deletes the cache ${name}, its counters, and ${entries(cache.entries)} of `,
    `${bytes(cache.bytes)}. It is refused while anything is registered there.`,
    name === "default" && " An open, empty cache takes its place.",
  ];
  return confirm(`Delete ${name}`, consequence, "Delete", async () => {
    await change("DELETE", pathOf(name));
    return `Deleted the cache ${name}.`;
  });
}

function finalize(cache, name) {
  const isOpen = cache.state === "open";
  const soft = "New weights are refused. Known weights can still be registered under new names.";
  const hard = `Nothing more with weights can be registered. It deletes the unused ${unused(cache)}.`;
  return openDialog({
    title: `Finalize ${name}`,
    content: [
      isOpen && choice("kind", "soft", true, h("b", "Soft. "), soft),
      choice("kind", "hard", !isOpen, h("b", "Hard. "), hard),
      h("p", "What is registered keeps serving. ", h("b", "Finalization cannot be undone.")),
      field("Type the cache's name to confirm", { name: "confirmation", required: true }),
    ],
    button: "Finalize",
    isDanger: true,
    async perform({ kind, confirmation }) {
      if (confirmation.value.trim() !== name) throw new Error(`Type ${name} to confirm.`);
      const body = JSON.stringify({ kind: kind.value });
      const { state } = await change("POST", `${pathOf(name)}/finalize`, { body });
      return `The cache ${name} is ${state}-finalized.`;
    },
  });
}

export const cacheActions = {
  createCache: create,
  limitCache: onCurrent(limit),
  pruneCache: onCurrent(prune),
  finalizeCache: onCurrent(finalize),
  deleteCache: onCurrent(remove),
};
