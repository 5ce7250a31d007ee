// The dialog that uploads a model or an adapter.

import { access, change, isKey, ONLY_CREATE, readOverview } from "../common/access.js";
import { find, withQuery } from "../common/api.js";
import {
  checkBox,
  confirm,
  field,
  group,
  NAME,
  openDialog,
  reveal,
  select,
} from "../common/dialog.js";
import { action, h, show } from "../common/dom.js";
import { bytes, count, entries, labelOf, some } from "../common/format.js";
import { Picker } from "../common/picker.js";
import { createCache, deleteCache } from "../overview/caches.js";
import { defaultOf, pathOf } from "./changes.js";
import { readSource } from "./source.js";

const NEW_CACHE = ".new"; // No name starts with a dot.
const PRECISIONS = {
  "": "As the files have it",
  int8: "int8: a quarter of the memory",
  bf16: "bf16: half the memory",
};
const PROBLEM_TYPES = {
  "": "As its config.json says, or else one label",
  single_label_classification: "One label for each input",
  multi_label_classification: "Any number of labels",
  regression: "Plain numbers",
};
const VERSION = {
  pattern: String.raw`[1-9]\d{0,17}`,
  title: "A whole number from 1, of up to 18 digits",
};

export async function upload() {
  const { caches } = await readOverview();
  const form = new UploadForm(caches);
  return openDialog({
    title: "Upload a model",
    content: form.content,
    button: "Upload",
    setUp: (fields) => form.setUp(fields),
    perform: async (_, activity) => sent(await form.request(), activity),
  });
}

class UploadForm {
  #fields;
  #source = Promise.resolve(null);
  #suggestedName = "";
  #summary = h("p", { role: "status" });
  #base = new Picker("Base", "Choose one", { bases: true }, (row) => row.state === "ready");
  #adapter = group(
    this.#base.element,
    field("Labels in their order, with commas (empty for those of its config.json)", {
      name: "labels",
    }),
    h(
      "div.pair",
      select("Its answer is", "problem_type", PROBLEM_TYPES),
      field("Modules that the base need not have", { name: "ignore_modules" }),
    ),
    checkBox(
      "allow_other_base",
      false,
      "Take it even if it was trained on another model of the Hub",
    ),
  );
  #precision = group(select("Precision", "precision", PRECISIONS));
  #newCache = group(field("The new cache's name", { name: "newCache", ...NAME }));

  /** A key is not told of the `caches`. */
  constructor(caches) {
    this.content = [
      h(
        "div.pair",
        field("A Hugging Face folder, or an adapter's", {
          type: "file",
          name: "folder",
          webkitdirectory: true,
        }),
        field("Or files: ONNX, tar, or a folder's", {
          type: "file",
          name: "files",
          multiple: true,
        }),
      ),
      this.#summary,
      this.#adapter,
      h(
        "div.pair",
        field("Name", { name: "model", ...NAME }),
        field("Version (empty for the next)", { name: "version", ...VERSION }),
      ),
      this.#precision,
      caches && cacheChoice(caches),
      this.#newCache,
    ];
  }

  setUp(fields) {
    const { folder, files, cache } = (this.#fields = fields);
    folder.onchange = () => this.#choose(folder, files);
    files.onchange = () => this.#choose(files, folder);
    const revealNewCache = () => reveal(this.#newCache, cache?.value === NEW_CACHE);
    cache?.addEventListener("change", revealNewCache);
    revealNewCache();
    reveal(this.#adapter, false);
  }

  /** Resolves to what `sent` takes. */
  async request() {
    const source = await this.#source;
    if (!source) throw new Error("Choose a model's folder, or its files.");
    const given = Object.fromEntries(new FormData(this.#fields.model.form));
    const { precision, labels, problem_type, ignore_modules, allow_other_base, version } = given;
    const [base, base_version] = source.kind === "model" ? [] : this.#base.list.value.split(":");
    const newCache = given.newCache?.trim();
    const forAdapter = {
      base,
      base_version,
      labels: labels?.trim(),
      problem_type,
      ignore_modules: ignore_modules?.trim(),
      allow_other_base,
    };
    const query = { version, precision, cache: newCache ?? given.cache, ...forAdapter };
    return { name: given.model.trim(), source, query, newCache };
  }

  #choose(input, other) {
    other.value = "";
    show(this.#summary);
    const fail = (error) => show(this.#summary, h("span.alarm", error.message));
    this.#source = input.files.length
      ? readSource([...input.files])
          .then((source) => this.#fill(source))
          .catch(fail)
      : null;
  }

  /** Shows the fields that apply to a source, with what its own files say. */
  async #fill(source) {
    const { kind, options } = source;
    const { model, precision, labels, problem_type, ignore_modules, allow_other_base } =
      this.#fields;
    const origin =
      options.trainedOn &&
      ` It was trained on ${options.trainedOn}, and will have its base's precision.`;
    show(this.#summary, source.summary, origin);
    reveal(this.#adapter, kind !== "model");
    reveal(this.#precision, kind !== "adapter");
    if (model.value === this.#suggestedName)
      model.value = this.#suggestedName = suggestedName(source.name);
    if (options.precision) precision.value = options.precision;
    labels.value = [options.labels ?? []].flat().join(", ");
    problem_type.value = options.problem_type ?? "";
    ignore_modules.value = [options.ignore_modules ?? options.ignore_module ?? []]
      .flat()
      .join(", ");
    allow_other_base.checked = Boolean(options.allow_other_base);
    Object.assign(this.#base.list, { required: kind === "adapter", value: "" });
    if (kind !== "model") await this.#base.load(options.base);
    if (options.base_version) this.#base.list.value = `${options.base}:${options.base_version}`;
    return source;
  }
}

function cacheChoice(caches) {
  const usable = caches.filter((cache) => cache.state !== "hard");
  const options = [
    usable.length > 0 &&
      h("option", { value: "" }, "That of its base or its earlier versions, or else default"),
    usable.map(({ name, state }) => h("option", { value: name }, `${name} (${state})`)),
    h("option", { value: NEW_CACHE }, "A new cache"),
  ];
  const note = usable.length
    ? "Weights are shared only within a cache, so in another one a base is stored again."
    : "Every cache is hard-finalized and takes no weights, so this needs a new one.";
  return h("label", "Cache", h("select", { name: "cache" }, options), h("span.quiet", note));
}

/** A key's names mostly have a prefix. */
function suggestedName(stem) {
  const name = stem.replace(/[^\w.-]+/g, "-").replace(/^[.-]+|-+$/g, "");
  const prefix = isKey() ? (access.key.models[0] ?? "").split("*")[0] : "";
  return ((name.startsWith(prefix) ? "" : prefix) + name).slice(0, 128);
}

/** Uploads, after a question if the name is taken. Resolves to the notice. */
async function sent({ name, source, query, newCache }, activity) {
  const existing = await find(pathOf(name));
  const replaces = existing?.versions.includes(Number(query.version));
  if (existing && !(await mayChange(name, query.version, replaces)))
    throw new Error("Nothing was uploaded.");
  // Unless it was asked, the server must find neither the name nor the version: either may be new.
  const version = query.version || (existing && "next");
  const cache = query.cache || (source.kind === "model" && existing?.cache.name);
  const headers = { ...source.headers, ...(replaces ? {} : ONLY_CREATE) };
  const path = withQuery(pathOf(name), { ...query, version, cache });
  if (newCache) await createCache(newCache);
  try {
    return noticeOf(await change("PUT", path, { body: source.body, headers, activity }));
  } catch (error) {
    if (newCache) await deleteCache(newCache).catch(() => {}); // The upload's error matters more.
    throw error;
  }
}

function mayChange(name, version, replaces) {
  async function describe() {
    const model = await find(pathOf(name));
    if (!model) return `${name} has been deleted, so this is a new model.`;
    const takes = model.task
      ? `is for ${model.task.kind.replaceAll("_", " ")}`
      : `takes ${some(
          model.inputs.map((each) => each.name),
          4,
        )}`;
    const which = model.precision ? `${takes}, in ${model.precision}` : takes;
    const now = `${name} exists. Its calls go to version ${defaultOf(model)}, which ${which}.`;
    if (replaces) return `${now} This replaces version ${version}, which cannot be undone.`;
    const isReleased = !model.promoted && (!version || Number(version) > defaultOf(model));
    return isReleased
      ? `${now} They will go to this upload at once, and fail if it takes other inputs. ` +
          `If it is another model, cancel and choose another name.`
      : `${now} They stay there until you promote this upload.`;
  }
  return confirm(
    `${replaces ? "Replace" : "Add to"} ${name}`,
    describe,
    replaces ? "Replace" : "Add a version",
  );
}

function noticeOf(added) {
  const { hits, misses, bytes: total, bytes_shared: shared } = added.cache;
  return [
    `${added.name} version ${added.version} is ${added.ready ? "serving" : "stored"}. ` +
      `Already packed: ${count(hits)} of `,
    `${entries(hits + misses)}, ${bytes(shared)} of ${bytes(total)}. `,
    added.only_tensors && `It takes only tensors: ${added.only_tensors}. `,
    added.ready && action("try", labelOf(added), "Try it", ".link"),
  ];
}
