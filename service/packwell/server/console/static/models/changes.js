// The buttons of a description: they release, download, unload and delete a model or an operator.

import { change, isKey, owns, sendAsOwner } from "../common/access.js";
import { find, withQuery } from "../common/api.js";
import { confirm, openDialog } from "../common/dialog.js";
import { action, button, h, save } from "../common/dom.js";
import { bytes } from "../common/format.js";
import { reportingErrors } from "../common/notices.js";
import { readCache } from "../overview/caches.js";

const FINAL = "Weights that others use stay. This cannot be undone.";

export const pathOf = (name, isModel = true) =>
  `api/v1/${isModel ? "models" : "operators"}/${name}`;

/** The version that answers the calls which name none. */
export const defaultOf = ({ promoted, versions }) => promoted ?? versions.at(-1);

export function changes(described) {
  const { name, version, versions, promoted, ready } = described;
  if (!owns(name)) return [];
  // Afterwards the description is out of date, and closes.
  const offer = (label, ask, style = ".change") =>
    button(
      label,
      async (element) => {
        let staysOpen = false;
        await reportingErrors(async () => (staysOpen = !(await ask(described))));
        if (!staysOpen) element.closest("dialog")?.close();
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

/** Asks before the default version changes. `target` says in words which it will be. */
function release(name, title, target, method, route, body) {
  const consequence = async () =>
    `Calls that name no version go to version ${defaultOf(await readModel(name))}. ` +
    `They will go to ${target}.`;
  const perform = async () => {
    const { version } = await change(method, `${pathOf(name)}/${route}`, {
      body: body && JSON.stringify(body),
    });
    return `Version ${version} now answers the calls to ${name}.`;
  };
  return confirm(`${title} ${name}`, consequence, title, perform, false);
}

function promote({ name, version }) {
  const target = `version ${version}, also after later uploads`;
  return release(name, "Promote", target, "PUT", "default", { version });
}

function rollBack({ name }) {
  const target = "the one that answered before it, also after later uploads";
  return release(name, "Roll back", target, "POST", "rollback");
}

function followHighest({ name }) {
  const target = "the highest, and so to each new upload";
  return release(name, "Release", target, "PUT", "default", { version: null });
}

const download = ({ name, version }) =>
  openDialog({
    title: `Download ${name}:${version}`,
    content: h("p", "This saves what was uploaded: an ONNX file, or a folder as a tar archive."),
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
    const isDefault = defaultOf(await readModel(name, version)) === version;
    return `This deletes ${what}${isDefault ? ", which is its default" : ""}. ${FINAL}`;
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
