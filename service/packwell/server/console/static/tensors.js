// Makes a request's tensors from typed values and from files, and reads those of an answer.
//
// An input has `name`, `shape` and `datatype`; its `data` as JSON text or its `bytes`; and `python`,
// an expression that gives the same array.

import { textOf } from "./api.js";
import { count } from "./format.js";

export const JSON_LENGTH = "Inference-Header-Content-Length";
const MOST_ELEMENTS = 2 ** 24;
// NumPy's name for each datatype, its code in a .npy file, and the array that reads it.
const TYPES = {
  BOOL: ["bool", "b1", Uint8Array],
  UINT8: ["uint8", "u1", Uint8Array],
  UINT16: ["uint16", "u2", Uint16Array],
  UINT32: ["uint32", "u4", Uint32Array],
  UINT64: ["uint64", "u8", BigUint64Array],
  INT8: ["int8", "i1", Int8Array],
  INT16: ["int16", "i2", Int16Array],
  INT32: ["int32", "i4", Int32Array],
  INT64: ["int64", "i8", BigInt64Array],
  FP16: ["float16", "f2"],
  BF16: ["bfloat16", "V2"],
  FP32: ["float32", "f4", Float32Array],
  FP64: ["float64", "f8", Float64Array],
};

const sizeOf = (shape) => shape.reduce((product, side) => product * side, 1);
const words = (text) => text.split(/[\s,[\]()]+/).filter(Boolean);
export const listed = (items) => `[${items.join(", ")}]`;
export const canReadBytes = (datatype) => Boolean(TYPES[datatype][2]);

/** `values` are repeated to fill the shape. */
export function fromValues({ name, datatype }, shapeText, valuesText) {
  const shape = words(shapeText.replace(/[x×]/g, " ")).map(Number);
  if (!shape.every((side) => Number.isInteger(side) && side >= 0)) {
    throw new Error("its shape must be sizes, such as 1, 3, 224, 224");
  }
  if (sizeOf(shape) > MOST_ELEMENTS) {
    throw new Error(`a shape of over ${count(MOST_ELEMENTS)} values needs a .npy file`);
  }
  const values = words(valuesText.toLowerCase()).map((word) => literal(word, datatype));
  if (!values.length) throw new Error("give at least one value");
  if (values.length > Math.max(sizeOf(shape), 1)) {
    throw new Error(`there are ${values.length} values, and the shape has room for fewer`);
  }
  const data = Array.from({ length: sizeOf(shape) }, (_, n) => values[n % values.length]);
  const pattern = listed(values).replaceAll("true", "True").replaceAll("false", "False");
  const python = `np.resize(np.array(${pattern}, "${TYPES[datatype][0]}"), ${listed(shape)})`;
  return { name, shape, datatype, data: `[${data}]`, python };
}

function literal(word, datatype) {
  if (datatype === "BOOL" && /^(0|1|true|false)$/.test(word)) return String(/[1t]/.test(word));
  if (/^[-+]?\d+$/.test(word)) return String(BigInt(word)); // A number would lose digits.
  if (Number.isFinite(Number(word))) return String(Number(word));
  throw new Error(`${word} is not a number`);
}

export async function fromFile(spec, file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const isNpy = textOf(bytes.subarray(1, 6)) === "NUMPY";
  const path = JSON.stringify(file.name);
  return { name: spec.name, ...(isNpy ? fromNpy(bytes, path) : fromJson(spec, bytes, path)) };
}

function fromNpy(file, path) {
  const start = file[6] === 1 ? 10 : 12;
  const end = start + file.subarray(8, start).reduceRight((sum, byte) => sum * 256 + byte, 0);
  const header = textOf(file.subarray(start, end));
  const [, order, code] = header.match(/'descr': *'([<>|])(\w+)'/) ?? [];
  const datatype = Object.keys(TYPES).find((each) => TYPES[each][1] === code);
  const sides = header.match(/'shape': *\(([\d, ]*)\)/);
  if (!datatype || !sides) throw new Error("the .npy file holds no array of numbers");
  const [shape, width, stored] = [words(sides[1]).map(Number), Number(code[1]), file.subarray(end)];
  if (stored.length !== sizeOf(shape) * width) throw new Error("the .npy file has the wrong size");
  const bytes = /'fortran_order': *True/.test(header) ? inRowOrder(stored, shape, width) : stored;
  for (let at = 0; order === ">" && at < bytes.length; at += width) {
    bytes.subarray(at, at + width).reverse();
  }
  return { shape, datatype, bytes, python: `np.load(${path})` };
}

function inRowOrder(stored, shape, width) {
  const bytes = new Uint8Array(stored.length);
  for (let from = 0; from < stored.length / width; from++) {
    let [rest, to] = [from, 0];
    for (const side of shape) [rest, to] = [Math.floor(rest / side), to * side + (rest % side)];
    bytes.set(stored.subarray(from * width, (from + 1) * width), to * width);
  }
  return bytes;
}

/** Reads JSON that holds nested lists, a tensor, a whole request, or lists by input name. */
function fromJson({ name, datatype }, bytes, path) {
  let [value, python] = [parseJson(bytes), `json.load(open(${path}, encoding="utf-8-sig"))`];
  const enter = (key) => ([value, python] = [value[key], `${python}[${JSON.stringify(key)}]`]);
  if (Array.isArray(value?.inputs)) {
    enter("inputs");
    enter(value.findIndex((tensor) => tensor?.name === name));
  } else if (!value?.shape && value?.constructor === Object) enter(name);
  let shape = value?.shape;
  if (shape) enter("data");
  if (value === undefined) throw new Error("the JSON file has no values for this input");
  if (!shape) {
    shape = [];
    for (let level = value; Array.isArray(level); level = level[0]) shape.push(level.length);
  }
  if (!datatype.startsWith("FP") && [value].flat(Infinity).some((n) => Math.abs(n) >= 2 ** 53)) {
    throw new Error("a browser cannot read integers so large from JSON; use a .npy file");
  }
  python = `np.array(${python}, "${TYPES[datatype][0]}").reshape(${JSON.stringify(shape)})`;
  return { shape, datatype, data: JSON.stringify(Array.isArray(value) ? value : [value]), python };
}

function parseJson(bytes) {
  try {
    return JSON.parse(textOf(bytes));
  } catch (error) {
    throw new Error(`the file is neither .npy nor JSON (${error.message})`);
  }
}

/** The `body` and `headers` of a request. `fields` go beside its inputs. */
export function encode(inputs, fields) {
  // The data is text already, in which large integers keep their digits.
  const tensors = inputs.map(({ name, shape, datatype, data, bytes }) => {
    const parameters = bytes && { binary_data_size: bytes.length };
    const text = JSON.stringify({ name, shape, datatype, parameters });
    return data ? `${text.slice(0, -1)},"data":${data}}` : text;
  });
  const text = JSON.stringify({ ...fields, inputs: [] }).replace(/]}$/, () => `${tensors}]}`);
  const binary = inputs.flatMap((input) => input.bytes ?? []);
  if (!binary.length) return { body: text, headers: {} };
  return { body: new Blob([text, ...binary]), headers: { [JSON_LENGTH]: new Blob([text]).size } };
}

/** The outputs of a finished request, each with its `values`. */
export function decode(request) {
  const { response } = request;
  let at = Number(request.getResponseHeader(JSON_LENGTH) ?? response.byteLength);
  return JSON.parse(textOf(response.slice(0, at))).outputs.map((output) => {
    if (output.data) return { ...output, values: output.data };
    const bytes = response.slice(at, (at += output.parameters.binary_data_size));
    return { ...output, values: new TYPES[output.datatype][2](bytes) };
  });
}
