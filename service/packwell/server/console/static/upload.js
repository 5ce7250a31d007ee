// The dialog that uploads a model or an adapter.

import { change, ONLY_CREATE } from "./access.js";
import { get, withQuery } from "./api.js";
import { createCache } from "./caches.js";
import { choice, confirm, field, NAME, openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { bytes, count, entries } from "./format.js";

const ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"];
const NEW_CACHE = ".new"; // No name starts with a dot.

export async function upload() {
  const { caches } = await get("api/v1/overview");
  const file = { type: "file", required: true };
  return openDialog({
    title: "Upload a model",
    content: [
      h(
        "div.choices",
        choice("kind", "model", true, "A whole model"),
        choice("kind", "adapter", false, "A LoRA adapter"),
      ),
      field("ONNX file", { ...file, name: "file", accept: ".onnx" }),
      field(ADAPTER_FILES.join(" and "), { ...file, name: "files", multiple: true }),
      field("Base, as name or name:version (empty for the one it names)", { name: "base" }),
      field("Name", { name: "model", ...NAME }),
      field("Version (empty for the next)", { name: "version", pattern: String.raw`[1-9]\d*` }),
      h("label", "Cache", h("select", { name: "cache" }, options(caches))),
      field("The new cache's name", { name: "newCache", ...NAME }),
      caches.every(isHard) &&
        h("p.quiet", "Every cache is hard-finalized and takes no weights, so this needs a new one."),
    ],
    button: "Upload",
    setUp,
    perform: send,
  });
}

const isHard = (cache) => cache.state === "hard";

function options(caches) {
  const option = (cache) =>
    h("option", { value: cache.name, disabled: isHard(cache) }, `${cache.name} (${cache.state})`);
  return [
    !caches.some(isHard) && h("option", { value: "" }, "Where it or its base is, or default"),
    caches.map(option),
    h("option", { value: NEW_CACHE }, "A new cache"),
  ];
}

function setUp({ kind, file, files, base, model, cache, newCache }) {
  const reveal = (input, isShown) => (input.disabled = input.parentElement.hidden = !isShown);
  const showWhatApplies = () => {
    reveal(file, kind.value === "model");
    for (const input of [files, base]) reveal(input, kind.value === "adapter");
    reveal(newCache, cache.value === NEW_CACHE);
  };
  showWhatApplies();
  file.form.onchange = showWhatApplies;
  let suggested = "";
  file.onchange = () => {
    if (model.value !== suggested) return;
    const stem = (file.files[0]?.name ?? "").replace(/\.onnx$/i, "").replace(/[^\w.-]+/g, "-");
    model.value = suggested = stem.replace(/^[.-]+|-+$/g, "").slice(0, 128);
  };
}

async function send(fields, progress) {
  const [name, version] = [fields.model.value.trim(), fields.version.value];
  const isAdapter = fields.kind.value === "adapter";
  const body = isAdapter ? formOf([...fields.files.files]) : fields.file.files[0];
  const [base, base_version] = isAdapter ? fields.base.value.trim().split(":") : [];
  const cache = (await chosenCache(fields)) || (!isAdapter && (await cacheOf(name)));
  const query = { version: version || "next", cache, base, base_version };
  // Once all is sent the server packs, for a time that it does not foretell.
  const onProgress = (done) => (done < 1 ? (progress.value = done) : progress.removeAttribute("value"));
  const put = (headers) =>
    change("PUT", withQuery(`api/v1/models/${name}`, query), { body, headers, onProgress });

  // The server decides whether the version exists: someone may just have added it.
  const added = await put(ONLY_CREATE).catch(async (error) => {
    const consequence = `Version ${version} of ${name} exists. Replacing it cannot be undone.`;
    if (error.status === 412 && (await confirm(`Replace ${name}`, consequence, "Replace"))) {
      return put({});
    }
    throw error;
  });
  const { hits, misses, bytes: total, bytes_shared: shared } = added.cache;
  return (
    `${added.name} version ${added.version} is serving. Already packed: ${count(hits)} of ` +
    `${entries(hits + misses)}, ${bytes(shared)} of ${bytes(total)}.`
  );
}

function formOf(files) {
  const form = new FormData();
  for (const name of ADAPTER_FILES) {
    // A browser may have numbered a download.
    const found = files.filter((file) => file.name.endsWith(name.slice(name.indexOf("."))));
    const file = found.length === 1 ? found[0] : found.find((each) => each.name === name);
    if (!file) throw new Error(`Choose both of the adapter's files: ${name} is missing.`);
    form.append(name, file, name);
  }
  return form;
}

/** A new cache is made first, and stays chosen in case the upload must be tried again. */
async function chosenCache({ cache, newCache }) {
  if (cache.value === NEW_CACHE) {
    const { name } = await createCache(newCache.value.trim());
    cache.append(h("option", { value: name }, `${name} (open)`));
    cache.value = name;
    cache.form.dispatchEvent(new Event("change"));
  }
  return cache.value;
}

const cacheOf = (name) =>
  get(`api/v1/models/${name}`).then(
    (model) => model.cache.name,
    (error) => (error.status === 404 ? "" : Promise.reject(error)),
  );
