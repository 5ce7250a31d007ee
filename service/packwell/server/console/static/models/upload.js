// The dialog that uploads a model or an adapter.

import { change, ONLY_CREATE, readOverview } from "../common/access.js";
import { find, withQuery } from "../common/api.js";
import { confirm, openDialog } from "../common/dialog.js";
import { action } from "../common/dom.js";
import { bytes, count, entries, labelOf, some } from "../common/format.js";
import { createCache, deleteCache } from "../overview/caches.js";
import { defaultOf, outline, pathOf, whyOnlyTensors } from "./model.js";
import { UploadForm } from "./upload_form.js";

export async function upload() {
  const { caches } = await readOverview();
  const form = new UploadForm(caches);
  return openDialog({
    title: "Upload a model",
    content: form.content,
    button: "Upload",
    setUp: (fields) => form.setUp(fields),
    perform: async (_, activity) => send(await form.read(), activity),
  });
}

/** Uploads, after a question if the name is taken. Resolves to the notice. */
async function send(given, activity) {
  const { name, version, cache, isNewCache, source, options } = given;
  const present = await find(pathOf(name));
  const replaces = present?.versions.includes(Number(version));
  if (present && !(await mayChange(given, replaces))) throw new Error("Nothing was uploaded.");
  // A name or a version that someone has added meanwhile is not taken over either.
  const condition = !replaces && (version || !present) && ONLY_CREATE;
  const { body, headers, query } = source.request(options);
  const path = withQuery(pathOf(name), {
    ...query,
    version: version || (present && "auto"),
    cache: cache || (source.kind === "model" && present?.cache.name),
  });
  if (isNewCache) await createCache(cache);
  try {
    const added = await change("PUT", path, {
      body,
      headers: { ...headers, ...condition },
      activity,
    });
    return noticeOf(added, !version && present?.versions.includes(added.version));
  } catch (error) {
    if (isNewCache) await deleteCache(cache).catch(() => {}); // The upload's error matters more.
    throw error;
  }
}

function mayChange({ name, version, options: { labels, precision } }, replaces) {
  const own = [
    labels && `the labels ${some(labels, 6)}`,
    precision && `the precision ${precision}`,
  ].filter(Boolean);
  const upload = own.length ? `this upload, with ${own.join(" and ")},` : "this upload";
  async function describe() {
    const model = await find(pathOf(name));
    if (!model) return `${name} has been deleted, so this is a new model.`;
    const now = `${name} exists. Its calls go to ${outline(model)}.`;
    if (replaces) return `${now} Version ${version} is replaced by ${upload} for good.`;
    if (model.promoted || Number(version || Infinity) < defaultOf(model)) {
      return `${now} They stay there, and go to ${upload} only if you promote it.`;
    }
    return (
      `${now} They will go to ${upload} at once, and fail if it takes other inputs. ` +
      "If it is another model, cancel and choose another name."
    );
  }
  const [title, button] = replaces ? ["Replace", "Replace"] : ["Add to", "Add a version"];
  return confirm(`${title} ${name}`, describe, button);
}

function noticeOf(added, isUnchanged) {
  const { hits, misses, bytes: total, bytes_shared: shared } = added.cache;
  const isDefault = added.version === defaultOf(added);
  const state = isDefault && added.ready ? "serving" : "stored";
  const reason = whyOnlyTensors(added);
  return [
    `${added.name} version ${added.version} ` +
      `${isUnchanged ? "was the same already" : `is ${state}`}. `,
    !isDefault && `Calls that name no version still go to version ${defaultOf(added)}. `,
    !isUnchanged &&
      `Already packed: ${count(hits)} of ${entries(hits + misses)}, ` +
        `${bytes(shared)} of ${bytes(total)}. `,
    reason && `It takes only tensors: ${reason}. `,
    added.ready && action("try", labelOf(added), "Try it", ".link"),
  ];
}
