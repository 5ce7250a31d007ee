// Reads arrays from .npy, .npz and JSON files, as the inputs of tensors.js, and writes .npy files.

import { textOf } from "../common/api.js";
import { sizeOf, TYPES, words } from "./tensors.js";

const NPY_ALIGNMENT = 64;

/** Resolves to the arrays of a file that was chosen for the input `own`, among all `specs`. */
export async function readArrays(file, own, specs) {
  const [bytes, path] = [new Uint8Array(await file.arrayBuffer()), JSON.stringify(file.name)];
  if (textOf(bytes.subarray(1, 6)) === "NUMPY")
    return [{ name: own.name, ...fromNpy(bytes, `np.load(${path})`) }];
  const arrays =
    textOf(bytes.subarray(0, 2)) === "PK"
      ? await fromNpz(bytes, path, own, specs)
      : fromJson(bytes, path, own, specs);
  if (arrays.length) return arrays;
  throw new Error(`it has no values for ${specs.map((spec) => spec.name).join(" or ")}`);
}

function fromNpy(file, python) {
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
  return { shape, datatype, bytes, python };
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

/** An array is for the input of its name or of its place, and a lone one for `own`. */
async function fromNpz(bytes, path, own, specs) {
  const members = await unzipped(bytes).catch(() =>
    Promise.reject(new Error("it is no whole .npz file")),
  );
  const keyOf = (spec, index) => {
    if (members.has(spec.name)) return spec.name;
    if (members.size === specs.length && members.has(`arr_${index}`)) return `arr_${index}`;
    const [lone] = members.keys();
    return spec === own && members.size === 1 && !specs.some(({ name }) => name === lone)
      ? lone
      : null;
  };
  return specs.flatMap((spec, index) => {
    const key = keyOf(spec, index);
    const python = `np.load(${path})[${JSON.stringify(key)}]`;
    return key === null ? [] : { name: spec.name, ...fromNpy(members.get(key), python) };
  });
}

/** Resolves to the members of a zip file, by their names without ".npy". */
async function unzipped(bytes) {
  const [view, members] = [new DataView(bytes.buffer), new Map()];
  const [u16, u32] = [(at) => view.getUint16(at, true), (at) => view.getUint32(at, true)];
  const end = bytes.length - 22; // NumPy writes no comment after the directory's last record.
  if (u32(end) !== 0x06054b50) throw new Error();
  for (let at = u32(end + 16), left = u16(end + 10); left > 0; left--) {
    const [name, header] = [textOf(bytes.subarray(at + 46, at + 46 + u16(at + 28))), u32(at + 42)];
    const start = header + 30 + u16(header + 26) + u16(header + 28);
    const stored = new Blob([bytes.subarray(start, start + u32(at + 20))]).stream();
    const content = u16(at + 10)
      ? stored.pipeThrough(new DecompressionStream("deflate-raw"))
      : stored;
    members.set(
      name.replace(/\.npy$/, ""),
      new Uint8Array(await new Response(content).arrayBuffer()),
    );
    at += 46 + u16(at + 28) + u16(at + 30) + u16(at + 32);
  }
  return members;
}

/** Reads JSON that holds nested lists, a tensor, a whole request, or either of the first by name. */
function fromJson(bytes, path, own, specs) {
  const whole = parseJson(bytes);
  const keysOf = (spec) => {
    if (Array.isArray(whole?.inputs))
      return ["inputs", whole.inputs.findIndex((tensor) => tensor?.name === spec.name)];
    if (whole?.constructor === Object && !whole.shape)
      return Object.hasOwn(whole, spec.name) && [spec.name];
    return spec === own && [];
  };
  const python = `json.load(open(${path}, encoding="utf-8-sig"))`;
  return specs.flatMap(
    (spec) => (keysOf(spec) && jsonTensor(spec, whole, keysOf(spec), python)) || [],
  );
}

function jsonTensor({ name, datatype }, value, keys, python) {
  const enter = (key) => ([value, python] = [value[key], `${python}[${JSON.stringify(key)}]`]);
  keys.forEach(enter);
  let shape = value?.shape;
  if (shape) enter("data");
  if (value === undefined) return null;
  if (!shape) {
    shape = [];
    for (let level = value; Array.isArray(level); level = level[0]) shape.push(level.length);
  }
  if (!datatype.startsWith("FP") && [value].flat(Infinity).some((n) => Math.abs(n) >= 2 ** 53)) {
    throw new Error("a browser cannot read integers so large from JSON; use a .npy file");
  }
  python = `np.array(${python}, "${TYPES[datatype][0]}").reshape(${JSON.stringify(shape)})`;
  return {
    name,
    shape,
    datatype,
    data: JSON.stringify(Array.isArray(value) ? value : [value]),
    python,
  };
}

function parseJson(bytes) {
  try {
    return JSON.parse(textOf(bytes));
  } catch {
    throw new Error("it is no .npy, .npz or JSON file");
  }
}

/** The .npy file of an array whose `values` are typed. Any others become 32-bit floats. */
export function npyOf({ shape, datatype, values }) {
  const isTyped = ArrayBuffer.isView(values);
  const [code, data] = isTyped
    ? [TYPES[datatype][1], values]
    : ["f4", Float32Array.from(values, Number)];
  const fields =
    `{'descr': '<${code}', 'fortran_order': False, 'shape': ` +
    `(${shape.map((side) => `${side},`).join("")})}`;
  const length = Math.ceil((fields.length + 11) / NPY_ALIGNMENT) * NPY_ALIGNMENT - 10;
  return new Blob([
    Uint8Array.of(0x93),
    "NUMPY",
    Uint8Array.of(1, 0),
    Uint16Array.of(length),
    `${fields.padEnd(length - 1)}\n`,
    data,
  ]);
}
