// The table of caches, and the dialogs that change one.

import { change, ONLY_CREATE, readOverview } from "../common/access.js";
import { choice, confirm, consequence, field, NAME, openDialog } from "../common/dialog.js";
import { action, badge, h, show, table } from "../common/dom.js";
import { bytes, count, entries } from "../common/format.js";
import { limitField, limitOf } from "../common/limits.js";

const COUNTERS = ["Entries", "Hits", "Misses", "Rejected", "Restored", "Rebuilt"];
const NUMBERS = ["Stored", "Unused", "Saved", ...COUNTERS];
const ALARMING = ["Rejected", "Rebuilt"];
const TONES = { open: "good", soft: "warm", hard: "plain" };

export function caches({ caches, damaged_caches }) {
  const rows = [...Object.entries(damaged_caches).map(damagedRow), ...caches.map(row)];
  return table(["Name", "State", ...NUMBERS.map((text) => `${text}#`), "#"], rows);
}

const nameCell = (name) => action("find", name, name, ".link", { title: "List its models" });

const changeButton = (name, label, cache) =>
  action(name, cache, label, ".link.change", { "aria-label": `${label} ${cache}` });

const damagedRow = ([name, reason]) => [
  nameCell(name),
  h("span", { title: reason }, badge("damaged", "bad")),
  ...NUMBERS.map(() => bytes(null)),
  changeButton("deleteCache", "Delete", name),
];

const row = (cache) => [
  nameCell(cache.name),
  badge(cache.state, TONES[cache.state]),
  bytes(cache.bytes) + (cache.max_bytes === null ? "" : ` of ${bytes(cache.max_bytes)}`),
  bytes(cache.unused_bytes),
  bytes(cache.bytes_saved_total),
  ...COUNTERS.map((counter) => {
    const value = cache[counter.toLowerCase()];
    return h(value && ALARMING.includes(counter) ? "b.alarm" : "span", count(value));
  }),
  [
    changeButton("limitCache", "Limit", cache.name),
    cache.unused_entries > 0 && changeButton("pruneCache", "Prune", cache.name),
    cache.state !== "hard" && changeButton("finalizeCache", "Finalize", cache.name),
    changeButton("deleteCache", "Delete", cache.name),
  ],
];

const pathOf = (name) => `api/v1/caches/${name}`;
const unused = (cache) => `${entries(cache.unused_entries)} of ${bytes(cache.unused_bytes)}`;

export const createCache = (name, max_bytes = null) =>
  change("PUT", pathOf(name), { body: JSON.stringify({ max_bytes }), headers: ONLY_CREATE });

export const deleteCache = (name) => change("DELETE", pathOf(name));

/** Resolves to a cache as it is now, and not as the table last showed it. */
export async function readCache(name) {
  const { caches, damaged_caches } = await readOverview();
  const cache = caches.find((each) => each.name === name);
  if (Object.hasOwn(damaged_caches, name)) return { damage: damaged_caches[name] };
  if (!cache) throw new Error(`The cache ${name} has been deleted.`);
  return cache;
}

const create = () =>
  openDialog({
    title: "New cache",
    content: [
      field("Name", { name: "cache", ...NAME }),
      limitField("Size limit"),
      h("p.quiet", "Weights are shared within a cache, and not between caches."),
    ],
    button: "Create",
    async perform({ cache, limit }) {
      return `Created the cache ${(await createCache(cache.value.trim(), limitOf(limit))).name}.`;
    },
  });

async function limit(name) {
  const [cache, warning] = [await readCache(name), h("p.alarm", { role: "status" })];
  const inUse = cache.bytes - cache.unused_bytes;
  const warn = (input) =>
    show(
      warning,
      (limitOf(input) ?? Infinity) < inUse &&
        `That is below the ${bytes(inUse)} in use. Those weights stay, and no new ones will fit.`,
    );
  return openDialog({
    title: `Limit ${name}`,
    content: [
      limitField("Size limit", cache.max_bytes),
      h("p", `It holds ${bytes(cache.bytes)}. At the limit, new weights are refused.`),
      cache.unused_entries > 0 && h("p", `Before that, its unused ${unused(cache)} may go.`),
      warning,
    ],
    button: "Set the limit",
    setUp: ({ limit }) => (limit.oninput = () => warn(limit))(),
    async perform({ limit }) {
      await readCache(name); // A PUT would create it again.
      const body = JSON.stringify({ max_bytes: limitOf(limit) });
      const { max_bytes } = await change("PUT", pathOf(name), { body });
      return (
        `The cache ${name} has ` +
        `${max_bytes === null ? "no limit" : `a limit of ${bytes(max_bytes)}`}.`
      );
    },
  });
}

function prune(name) {
  const describe = async () => `This deletes ${unused(await readCache(name))} that nothing uses.`;
  return confirm(`Prune ${name}`, describe, "Prune", async () => {
    const { bytes: left } = await change("POST", `${pathOf(name)}/prune`);
    return `Pruned the cache ${name}. It holds ${bytes(left)}.`;
  });
}

function remove(name) {
  async function describe() {
    const { damage, ...cache } = await readCache(name);
    const what = damage
      ? `This deletes the cache ${name}, which is damaged: ${damage}.`
      : `This deletes the cache ${name}, its counters, ` +
        `and ${entries(cache.entries)} of ${bytes(cache.bytes)}.`;
    const afterwards = name === "default" ? " An open, empty cache takes its place." : "";
    return `${what} It is refused while anything is registered there.${afterwards}`;
  }
  return confirm(`Delete ${name}`, describe, "Delete", async () => {
    await deleteCache(name);
    return `Deleted the cache ${name}.`;
  });
}

async function finalize(name) {
  const isOpen = (await readCache(name)).state === "open";
  const soft = "New weights are refused. Known weights can still be registered under new names.";
  const pruning = await consequence(
    async () => `Hard finalization deletes the unused ${unused(await readCache(name))}.`,
  );
  return openDialog({
    title: `Finalize ${name}`,
    content: [
      isOpen && choice("kind", "soft", true, h("b", "Soft. "), soft),
      choice(
        "kind",
        "hard",
        !isOpen,
        h("b", "Hard. "),
        "Nothing more with weights can be registered.",
      ),
      pruning.element,
      h("p", "What is registered keeps serving. ", h("b", "Finalization cannot be undone.")),
      field("Type the cache's name to confirm", { name: "confirmation", required: true }),
    ],
    button: "Finalize",
    isDanger: true,
    async perform({ kind, confirmation }) {
      if (confirmation.value.trim() !== name) throw new Error(`Type ${name} to confirm.`);
      if (kind.value === "hard") await pruning.check();
      const body = JSON.stringify({ kind: kind.value });
      const { state } = await change("POST", `${pathOf(name)}/finalize`, { body });
      return `The cache ${name} is ${state}-finalized.`;
    },
  });
}

export const cacheActions = {
  createCache: create,
  limitCache: limit,
  pruneCache: prune,
  finalizeCache: finalize,
  deleteCache: remove,
};
