// Makes the body of an upload from what a user has chosen: a folder, its files, or one file.

import { bytes, plural, sum } from "../common/format.js";
import { tar } from "./tar.js";

const TAR = { "Content-Type": "application/x-tar" };
const OPTIONS_FILE = "packwell.json";
const ADAPTER_FILE = /^adapter_(config\.json|model\.(safetensors|bin))$/;
const MODEL_FILE = /^config\.json$|^(onnx\/)?[^/]*\.onnx$/;
const NEEDED = /^[^.][^/]*\.(json|txt|jinja|safetensors)$/;
// These go with no content, so that the server can still say when the weights are only a pickle.
const PICKLE = /^(pytorch_model|adapter_model)[^/]*\.bin$|^[^/]*\.(pt|pth|ckpt)$/;

/**
 * Resolves to a source. It has a `summary`, a `name` to suggest, its `kind` ("model", "adapter", or
 * "archive", which may be either), and the `options` that its own files give. `request` takes the
 * options of the form, and returns the `body`, the `headers` and the `query`.
 */
export async function readSource(chosen) {
  const [first] = chosen;
  const folder = first.webkitRelativePath.split("/")[0];
  if (!folder && chosen.length === 1 && !ADAPTER_FILE.test(pathOf(first))) return oneFile(first);

  const files = new Map(chosen.map((file) => [pathOf(file), file]));
  const has = (pattern) => [...files.keys()].some((path) => pattern.test(path));
  if (!has(ADAPTER_FILE) && !has(MODEL_FILE)) throw new Error(noModelIn([...files.keys()]));
  const stored = await settings(files, OPTIONS_FILE);
  const contents = await neededFiles(files);
  const size = bytes(sum(contents, ([, file]) => file.size));
  const isAdapter = has(ADAPTER_FILE);
  return {
    summary:
      `${isAdapter ? "An adapter" : "A model"} in ${plural(contents.length, "file")}, ` +
      `of ${size}.`,
    name: folder,
    kind: isAdapter ? "adapter" : "model",
    options: { ...(isAdapter && (await adapterOptions(files))), ...stored },
    request(options) {
      // What the form does not show stays in the file, for the server to use or to refuse.
      const text = JSON.stringify({ ...stored, ignore_module: undefined, ...options });
      return { body: tar([...contents, [OPTIONS_FILE, new Blob([text])]]), headers: TAR };
    },
  };
}

/** A browser may have numbered a file that it downloaded. */
const pathOf = (file) =>
  file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name.replace(/ \(\d+\)(?=\.)/, "");

function oneFile(file) {
  const [, name, suffix = ""] = /^(.*?)(\.onnx|\.tar|\.tar\.gz|\.tgz)?$/is.exec(file.name);
  const isArchive = /^\.t/i.test(suffix);
  const coding = /gz$/i.test(suffix) && { "Content-Encoding": "gzip" };
  const headers = isArchive
    ? { ...TAR, ...coding }
    : { "Content-Type": "application/octet-stream" };
  return {
    summary: `${file.name}, of ${bytes(file.size)}.`,
    name,
    kind: isArchive ? "archive" : "model",
    options: {},
    request: (options) => ({ body: file, headers, query: options }),
  };
}

function noModelIn(paths) {
  const inner = paths.flatMap((path) => /^(.+)\/(adapter_)?config\.json$/.exec(path)?.[1] ?? []);
  const latest = inner.sort((a, b) => a.localeCompare(b, "en", { numeric: true })).at(-1);
  if (latest) return `That folder holds no model itself. Choose one within it, such as ${latest}.`;
  return "That holds no model: it has no config.json, adapter_config.json or ONNX file.";
}

/** Resolves to pairs of a path and a Blob. The rest of a folder can be far larger. */
async function neededFiles(files) {
  const modules = Object.values(await settings(files, "modules.json")).flatMap(
    (each) => each?.path || [],
  );
  const hasGraph = [...files.keys()].some((path) => /^[^/]*\.onnx$/.test(path));
  const isNeeded = (path) =>
    NEEDED.test(path) ||
    path.startsWith("onnx/model.onnx") ||
    modules.some((module) => path.startsWith(`${module}/`)) ||
    (hasGraph && /^[^.][^/]*$/.test(path)); // Its external data may have any name.
  return [...files]
    .filter(([path]) => path !== OPTIONS_FILE && (isNeeded(path) || PICKLE.test(path)))
    .map(([path, file]) => [path, PICKLE.test(path) ? new Blob() : file]);
}

/** The base that an adapter names, and whether a config.json beside it has its labels. */
async function adapterOptions(files) {
  const { base_model_name_or_path } = await settings(files, "adapter_config.json");
  const trainedOn = String(base_model_name_or_path ?? "");
  const hasLabels = Boolean((await settings(files, "config.json")).id2label);
  return { trainedOn, base: trainedOn.split(/[/\\]/).findLast(Boolean), hasLabels };
}

async function settings(files, name) {
  try {
    return files.has(name) ? { ...JSON.parse(await files.get(name).text()) } : {};
  } catch {
    throw new Error(`${name} is damaged: it is not JSON.`);
  }
}
