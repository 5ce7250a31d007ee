// The fields of an upload, which follow what is chosen.

import { access, isKey } from "../common/access.js";
import { find } from "../common/api.js";
import { checkBox, field, group, NAME, reveal, select } from "../common/dialog.js";
import { h, show } from "../common/dom.js";
import { Picker } from "../common/picker.js";
import { pathOf } from "./model.js";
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

export class UploadForm {
  #fields;
  #source = Promise.resolve(null);
  #labels = [];
  /** The fields that the user has changed. The others follow the source and the name. */
  #edited = new Set();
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
    const { folder, files, cache, model } = (this.#fields = fields);
    folder.onchange = () => this.#choose(folder, files);
    files.onchange = () => this.#choose(files, folder);
    const revealNewCache = () => reveal(this.#newCache, cache?.value === NEW_CACHE);
    cache?.addEventListener("change", revealNewCache);
    model.form.oninput = ({ target }) => this.#edited.add(target);
    model.onchange = () =>
      (this.#source = this.#source.then((source) => source && this.#suggestOptions(source)));
    revealNewCache();
    reveal(this.#adapter, false);
  }

  /** Resolves to the `source` with its `options`, and to where it goes. */
  async read() {
    const source = await this.#source;
    if (!source) throw new Error("Choose a model's folder, or its files.");
    const given = Object.fromEntries(new FormData(this.#fields.model.form));
    const options = {
      ...(source.kind !== "adapter" && { precision: given.precision || null }),
      ...(source.kind !== "model" && this.#adapterOptions(given)),
    };
    const newCache = given.newCache?.trim();
    return {
      name: given.model.trim(),
      version: given.version,
      cache: newCache ?? given.cache,
      isNewCache: Boolean(newCache),
      source,
      options,
    };
  }

  #adapterOptions({ labels, problem_type, ignore_modules, allow_other_base }) {
    const [base, version] = this.#base.list.value.split(":");
    // A label that a file has given may hold a comma.
    const typed = labels.trim() ? labels.split(",").map((label) => label.trim()) : null;
    return {
      base,
      base_version: Number(version) || null,
      labels: typed && labels === this.#labels.join(", ") ? this.#labels : typed,
      problem_type: problem_type || null,
      ignore_modules: ignore_modules.trim(),
      allow_other_base: Boolean(allow_other_base),
    };
  }

  #choose(input, other) {
    other.value = "";
    show(this.#summary);
    const fail = (error) => show(this.#summary, h("span.alarm", error.message));
    const reading = async () =>
      input.files.length > 0 && this.#show(await readSource([...input.files]));
    this.#source = reading().catch(fail);
  }

  /** Shows the fields that apply to a source. */
  async #show(source) {
    const { kind, options } = source;
    const origin =
      options.trainedOn &&
      ` It was trained on ${options.trainedOn}, and will have its base's precision.`;
    show(this.#summary, source.summary, origin);
    reveal(this.#adapter, kind !== "model");
    reveal(this.#precision, kind !== "adapter");
    this.#suggest("model", suggestedName(source.name));
    Object.assign(this.#base.list, { required: kind === "adapter", value: "" });
    if (kind !== "model") await this.#base.load(options.base);
    if (options.base_version) this.#base.list.value = `${options.base}:${options.base_version}`;
    return this.#suggestOptions(source);
  }

  /** PEFT saves no labels, so what the files leave out is as in the name's present version. */
  async #suggestOptions(source) {
    const { kind, options } = source;
    const { model } = this.#fields;
    const present =
      model.validity.valid && (await find(pathOf(model.value.trim())).catch(() => null));
    const head = kind === "adapter" && !options.hasLabels && present?.adapter ? present.task : null;
    const isNamed = head?.labels.some((label, index) => label !== `LABEL_${index}`);
    this.#labels = [options.labels ?? (isNamed ? head.labels : [])].flat();
    this.#suggest("labels", this.#labels.join(", "));
    this.#suggest("problem_type", options.problem_type ?? head?.problem_type);
    this.#suggest("precision", options.precision ?? (present?.adapter ? null : present?.precision));
    this.#suggest(
      "ignore_modules",
      [options.ignore_modules ?? options.ignore_module ?? []].flat().join(", "),
    );
    this.#suggest("allow_other_base", Boolean(options.allow_other_base), "checked");
    return source;
  }

  #suggest(name, value, property = "value") {
    if (!this.#edited.has(this.#fields[name])) this.#fields[name][property] = value ?? "";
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

/** A key's names mostly have a prefix. A checkpoint's folder says nothing of its model. */
function suggestedName(stem) {
  if (/^checkpoint-\d+$/.test(stem)) return "";
  const name = stem
    .normalize("NFKD")
    .replace(/\p{Mark}/gu, "")
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[.-]+|-+$/g, "");
  const prefix = isKey() ? (access.key.models[0] ?? "").split("*")[0] : "";
  return ((name.startsWith(prefix) ? "" : prefix) + name).slice(0, 128);
}
