// The dialog that tries a model or an operator, with a form made from its signature.

import { get, send } from "./api.js";
import { field, openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { output } from "./outputs.js";
import { snippets } from "./snippets.js";
import { canReadBytes, decode, encode, fromFile, fromValues, listed } from "./tensors.js";

// What an operator of each type may be told at each run.
const OPTIONS = { deconvolution2d: "adjustment", resize_bilinear2d: "output_size" };

export async function tryOut(label) {
  const [name, version] = label.split(":");
  const path = `v2/models/${name}/versions/${version ?? 1}`;
  const signature = await get(path);
  const operator = !version && (await get(`api/v1/operators/${name}`));
  const option = OPTIONS[operator.type];
  const needsSize = option === "output_size" && !operator.parameters.output_size;
  return openDialog({
    title: `Try ${label}`,
    content: [
      signature.inputs.map((spec, n) => inputFields(spec, n, Boolean(operator))),
      option && field(`${option}: n, or h,w`, { name: "option", value: needsSize ? "64,64" : "" }),
    ],
    button: "Run",
    staysOpen: true,
    async perform(fields) {
      const inputs = await Promise.all(signature.inputs.map((spec, n) => input(spec, n, fields)));
      const options = fields.option?.value.trim() ? { [option]: fields.option.value } : undefined;
      return run({ name, version, path: `${path}/infer`, inputs, options }, signature.outputs);
    },
  });
}

function inputFields(spec, n, isOperator) {
  const shape = exampleShape(spec.shape, isOperator);
  const room = shape.reduce((product, side) => product * side, 1);
  const values = exampleValues(spec).slice(0, Math.max(room, 1));
  return h(
    "fieldset",
    h("legend", h("b", h("bdi", spec.name)), ` ${spec.datatype} ${listed(spec.shape)}`),
    field("Shape", { name: `shape${n}`, value: shape.join(", ") }),
    field("Values, repeated to fill it", { name: `values${n}`, value: values.join(", ") }),
    field("Or a .npy or JSON file", { name: `file${n}`, type: "file", accept: ".npy,.json" }),
  );
}

/** A batch of one picture, which for an operator has its channels last, or of a short text. */
function exampleShape(shape, isOperator) {
  const free = shape.length !== 4 ? [1] : isOperator ? [1, 32, 32, 3] : [1, 3, 224, 224];
  const isChannelsLast = [1, 3].includes(shape[3]) && !isOperator;
  const example = (axis) => (isChannelsLast && axis === 1 ? 224 : (free[axis] ?? 16));
  return shape.map((side, axis) => (side < 0 ? example(axis) : side));
}

/** Most integers are tokens or masks, where 1 is valid. Some encoders know one token type only. */
function exampleValues({ name, datatype }) {
  if (datatype.startsWith("FP")) return [0, 0.25, 0.5, 0.75, 1];
  return /type|segment|index/.test(name) ? [0] : [1];
}

async function input(spec, n, fields) {
  const [file] = fields[`file${n}`].files;
  try {
    if (file) return await fromFile(spec, file);
    return fromValues(spec, fields[`shape${n}`].value, fields[`values${n}`].value);
  } catch (error) {
    throw new Error(`${spec.name}: ${error.message}`);
  }
}

async function run(call, outputSpecs) {
  const outputs = outputSpecs.map(({ name, datatype }) => ({
    name,
    parameters: { binary_data: canReadBytes(datatype) },
  }));
  const request = encode(call.inputs, { parameters: call.options, outputs });
  const started = performance.now();
  const answered = await send("POST", call.path, request);
  const seconds = (performance.now() - started) / 1000;
  return h(
    "div.result",
    h("p", `Answered in ${duration(seconds)}, with the way there and back.`),
    decode(answered).map((each) => output(each, !call.version)),
    snippets(call),
  );
}
