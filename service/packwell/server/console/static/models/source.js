// Makes the body of an upload from what a user has chosen: a folder, its files, or one file.

import { bytes, plural, sum } from "../common/format.js";

const TAR = "application/x-tar";
const BLOCK = 512;
const ADAPTER_FILE = /^adapter_(config\.json|model\.(safetensors|bin))$/;
// No model is read from these, and they can be many times its size.
const LEFT_OUT = /(^|\/)\.|^(checkpoint-\d+|runs|openvino|coreml)\/|^onnx\/(?!model\.onnx)/;
// These go with no content, so that the server can still say when the weights are only a pickle.
const EMPTIED =
  /(^|\/)(pytorch_model|adapter_model|training_args)[^/]*\.bin$|\.(pt|pth|ckpt|h5|msgpack|ot|gguf)$/;

/**
 * Resolves to the `body` and the `headers`, a `summary`, a `name` to suggest, its `kind` ("model",
 * "adapter", or "archive", which may be either), and the `options` that its own files give.
 */
export async function readSource(chosen) {
  const [first] = chosen;
  const folder = first.webkitRelativePath.split("/")[0];
  if (!folder && chosen.length === 1 && !ADAPTER_FILE.test(pathOf(first))) return oneFile(first);

  const files = new Map(
    chosen.map((file) => [pathOf(file), file]).filter(([path]) => !LEFT_OUT.test(path)),
  );
  const isAdapter = [...files.keys()].some((path) => ADAPTER_FILE.test(path));
  if (
    !isAdapter &&
    ![...files.keys()].some((path) => /^config\.json$|^(onnx\/)?[^/]*\.onnx$/.test(path))
  ) {
    throw new Error(noModelIn(chosen));
  }
  const contents = [...files].map(([path, file]) => [path, EMPTIED.test(path) ? new Blob() : file]);
  const size = sum(contents, ([, file]) => file.size);
  return {
    body: tar(contents),
    headers: { "Content-Type": TAR },
    summary:
      `${isAdapter ? "An adapter" : "A model"} in ${plural(files.size, "file")}, ` +
      `of ${bytes(size)}.`,
    name: folder,
    kind: isAdapter ? "adapter" : "model",
    options: await optionsIn(files),
  };
}

/** A browser may have numbered a file that it downloaded. */
const pathOf = (file) =>
  file.webkitRelativePath.replace(/^[^/]*\//, "") || file.name.replace(/ \(\d+\)(?=\.)/, "");

function oneFile(file) {
  const isArchive = /\.tar$/i.test(file.name);
  return {
    body: file,
    headers: { "Content-Type": isArchive ? TAR : "application/octet-stream" },
    summary: `${file.name}, of ${bytes(file.size)}.`,
    name: file.name.replace(/\.(onnx|tar)$/i, ""),
    kind: isArchive ? "archive" : "model",
    options: {},
  };
}

function noModelIn(chosen) {
  const inner = chosen
    .map((file) => /^(.+)\/(adapter_)?config\.json$/.exec(pathOf(file))?.[1])
    .find(Boolean);
  if (inner) return `That folder holds no model itself. Choose one within it, such as ${inner}.`;
  return "That holds no model: it has no config.json, adapter_config.json or ONNX file.";
}

/** The options of a packwell.json, and the base that an adapter names. */
async function optionsIn(files) {
  async function settings(name) {
    try {
      return files.has(name) ? { ...JSON.parse(await files.get(name).text()) } : {};
    } catch {
      throw new Error(`${name} is damaged: it is not JSON.`);
    }
  }
  const trainedOn = String((await settings("adapter_config.json")).base_model_name_or_path ?? "");
  const base = trainedOn.split(/[/\\]/).findLast(Boolean);
  return { trainedOn, base, ...(await settings("packwell.json")) };
}

/** The Blob refers to the files, and so reads none of them into memory. */
function tar(files) {
  const member = (content, type, name = "") => [
    header(name, content.size, type),
    content,
    new Uint8Array(-content.size & (BLOCK - 1)),
  ];
  // GNU's type L holds the name of the next member, which may then have any length.
  const members = files.flatMap(([path, file]) => [
    ...member(new Blob([path]), "L"),
    ...member(file, "0", "file"),
  ]);
  return new Blob([...members, new Uint8Array(2 * BLOCK)]);
}

function header(name, size, type) {
  const block = new Uint8Array(BLOCK);
  const write = (at, text) => block.set(new TextEncoder().encode(text), at);
  write(0, name);
  write(124, size.toString(8).padStart(11, "0"));
  write(148, `${" ".repeat(8)}${type}`); // The checksum counts its own place as spaces.
  write(
    148,
    `${sum(block, (byte) => byte)
      .toString(8)
      .padStart(6, "0")}\0`,
  );
  return block;
}
