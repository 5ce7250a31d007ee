// Makes a request's tensors from typed values, and reads those of an answer.
//
// An input has `name`, `shape` and `datatype`; its `data` as JSON text or its `bytes`; and `python`,
// an expression that gives the same array. That may read a `file`, which the user is offered.

import { textOf } from "../common/api.js";
import { count } from "../common/format.js";

const JSON_LENGTH = "Inference-Header-Content-Length";
const MOST_ELEMENTS = 2 ** 24;
// NumPy's name for each datatype, its code in a .npy file, and the array that reads it.
export const TYPES = {
  BOOL: ["bool", "b1", Uint8Array],
  UINT8: ["uint8", "u1", Uint8Array],
  UINT16: ["uint16", "u2", Uint16Array],
  UINT32: ["uint32", "u4", Uint32Array],
  UINT64: ["uint64", "u8", BigUint64Array],
  INT8: ["int8", "i1", Int8Array],
  INT16: ["int16", "i2", Int16Array],
  INT32: ["int32", "i4", Int32Array],
  INT64: ["int64", "i8", BigInt64Array],
  FP16: ["float16", "f2", globalThis.Float16Array],
  BF16: ["bfloat16", "V2"],
  FP32: ["float32", "f4", Float32Array],
  FP64: ["float64", "f8", Float64Array],
};

export const sizeOf = (shape) => shape.reduce((product, side) => product * side, 1);
export const words = (text) => text.split(/[\s,[\]()]+/).filter(Boolean);
export const listed = (items) => `[${items.join(", ")}]`;
export const canReadBytes = (datatype) => Boolean(TYPES[datatype][2]);

export function parseShape(text) {
  const shape = words(text.replace(/[x×]/g, " ")).map(Number);
  if (!shape.every((side) => Number.isInteger(side) && side >= 0)) {
    throw new Error("its shape must be sizes, such as 1, 3, 224, 224");
  }
  if (sizeOf(shape) > MOST_ELEMENTS) {
    throw new Error(`a shape of over ${count(MOST_ELEMENTS)} values needs a .npy file`);
  }
  return shape;
}

/** `values` are repeated to fill the shape. */
export function fromValues({ name, datatype }, shape, valuesText) {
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

/** Returns an FP64 input that has `bytes` as FP32. */
export function narrowed(input) {
  const floats = Float32Array.from(new Float64Array(input.bytes.slice().buffer));
  const python = `${input.python}.astype("float32")`;
  return { ...input, datatype: "FP32", bytes: new Uint8Array(floats.buffer), python };
}

function literal(word, datatype) {
  if (datatype === "BOOL" && /^(0|1|true|false)$/.test(word)) return String(/[1t]/.test(word));
  if (/^[-+]?\d+$/.test(word)) return String(BigInt(word)); // A number would lose digits.
  if (Number.isFinite(Number(word))) return String(Number(word));
  throw new Error(`${word} is not a number. This input takes numbers, and no text`);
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
