// The buttons of a description: they release, download, unload and delete a model or an operator.

import { change, isKey, owns, sendAsOwner } from "../common/access.js";
import { find, get, withQuery } from "../common/api.js";
import { confirm, openDialog } from "../common/dialog.js";
import { action, button, h, save } from "../common/dom.js";
import { bytes } from "../common/format.js";
import { notify } from "../common/notices.js";
import { readCache } from "../overview/caches.js";
import { defaultOf, outline, pathOf } from "./model.js";

const FINAL = "Other models and adapters that use its weights keep working. This cannot be undone.";
const STAYS = "also after later uploads";

export function changes(described) {
  const { name, version, versions, promoted, ready } = described;
  if (!owns(name)) return [];
  // Afterwards the description is out of date, and closes.
  const offer = (label, ask, style = ".change") =>
    button(
      label,
      async (element) => {
        const isDone = await ask(described).catch((error) =>
          notify(error.message, { isError: true }),
        );
        if (isDone) element.closest("dialog")?.close();
      },
      style,
    );
  const loading = !isKey() && (ready ? offer("Unload…", unload) : offer("Load…", load));
  if (!version) return [loading, offer("Delete…", deleteOperator)];
  const isDefault = version === defaultOf(described);
  return [
    version !== promoted && offer("Promote…", promote),
    isDefault && versions[0] < version && offer("Roll back…", rollBack),
    promoted && offer("Release each upload…", followHighest),
    offer("Download…", download, ""),
    loading,
    version !== promoted && versions.length > 1 && offer("Delete this version…", deleteVersion),
    offer(versions.length > 1 ? "Delete all versions…" : "Delete…", deleteModel),
  ];
}

/** Resolves to a model as it is now. */
async function readModel(name, version) {
  const model = await find(pathOf(name), { version });
  if (!model)
    throw new Error(`${version ? `Version ${version} of ${name}` : name} has been deleted.`);
  return model;
}

/** Asks before the default version changes. `readTarget` gets the present one's description. */
function release(name, title, readTarget, until, request) {
  async function describe() {
    const present = await readModel(name);
    const [from, to] = [present, await readTarget(present)].map(outline);
    return `Calls that name no version go to ${from}. They will go to ${to}, ${until}.`;
  }
  async function perform() {
    return `Version ${(await change(...request)).version} now answers the calls to ${name}.`;
  }
  return confirm(`${title} ${name}`, describe, title, perform, false);
}

const promotion = (name, version) => [
  "PUT",
  `${pathOf(name)}/default`,
  { body: JSON.stringify({ version }) },
];

const promote = ({ name, version }) =>
  release(name, "Promote", () => readModel(name, version), STAYS, promotion(name, version));

function rollBack({ name }) {
  const path = `${pathOf(name)}/rollback`;
  return release(name, "Roll back", () => get(path), STAYS, ["POST", path]);
}

function followHighest({ name }) {
  const readHighest = ({ versions }) => readModel(name, versions.at(-1));
  return release(
    name,
    "Release",
    readHighest,
    "and then to each new upload",
    promotion(name, null),
  );
}

const download = ({ name, version, precision }) =>
  openDialog({
    title: `Download ${name}:${version}`,
    content: h(
      "p",
      "This saves what was uploaded: an ONNX file, or a folder as a tar archive.",
      precision && ` Its precision, ${precision}, is not in those files.`,
    ),
    button: "Download",
    async perform(_, activity) {
      const answer = await sendAsOwner("GET", withQuery(`${pathOf(name)}/files`, { version }), {
        activity,
      });
      const [, file] = answer.getResponseHeader("Content-Disposition").match(/filename="(.*)"/);
      save(file, answer.response);
      return `Saved ${file}, of ${bytes(answer.response.byteLength)}.`;
    },
  });

async function inRepository(name, verb) {
  await change("POST", `v2/repository/models/${name}/${verb}`);
  return `${name} is ${verb}ed.`;
}

function load({ name }) {
  const describe = () => "This serves it again. If it has files in --models, they are read anew.";
  return confirm(`Load ${name}`, describe, "Load", () => inRepository(name, "load"), false);
}

function unload({ name }) {
  const describe = () => `Calls to any version of ${name} fail until it is loaded again.`;
  return confirm(`Unload ${name}`, describe, "Unload", () => inRepository(name, "unload"));
}

function deleteOperator({ name, cache }) {
  const describe = () => `This deletes the operator ${name}. ${FINAL}`;
  return confirm(`Delete ${name}`, describe, "Delete", () =>
    deleted(`the operator ${name}`, pathOf(name, false), cache),
  );
}

function deleteVersion({ name, version, cache }) {
  const what = `version ${version} of ${name}`;
  async function describe() {
    const model = await readModel(name, version);
    const successor =
      defaultOf(model) === version && ` Its calls will go to version ${model.versions.at(-2)}.`;
    return `This deletes ${what}.${successor || ""} ${FINAL}`;
  }
  return confirm(`Delete ${name}`, describe, "Delete", () =>
    deleted(what, withQuery(pathOf(name), { version }), cache),
  );
}

function deleteModel({ name, cache }) {
  let versions;
  const what = () =>
    `${versions.length > 1 ? "versions" : "version"} ${versions.join(", ")} of ${name}`;
  async function describe() {
    ({ versions } = await readModel(name));
    return `This deletes ${what()}. ${FINAL}`;
  }
  const perform = () => deleted(what(), withQuery(pathOf(name), { among: versions.join() }), cache);
  return confirm(`Delete ${name}`, describe, "Delete", perform);
}

/** Deletes, and resolves to a notice that says why the stored bytes have not fallen. */
async function deleted(what, path, cache) {
  await change("DELETE", path);
  const unused = cache && !isKey() && (await readCache(cache.name).catch(() => null))?.unused_bytes;
  const kept = unused > 0 && [
    ` The cache ${cache.name} keeps ${bytes(unused)} of unused weights, ` +
      `in case they are uploaded again. `,
    action("pruneCache", cache.name, "Prune…", ".link"),
  ];
  return [`Deleted ${what}.`, kept];
}
