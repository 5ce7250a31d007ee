// The fields of one input tensor. They show what will be sent: typed values, an array or a picture.

import { checkBox, field, group, reveal, select } from "../common/dialog.js";
import { button, h, show } from "../common/dom.js";
import { axesOf, decoded, SCALINGS, toTensor } from "./pictures.js";
import { canReadBytes, fromValues, listed, narrowed, parseShape, sizeOf } from "./tensors.js";

const LONGEST_PICTURE_SIDE = 1024;
const SIDE_MULTIPLE = 32;
const SAMPLE_RATE = 16_000;

export class TensorInput {
  #isOperator;
  #axes;
  #array = null;
  #bitmap = null;
  #isShapeTyped = false;
  #origin = h("p", { role: "status" });

  /** `onFile` gets each file that is chosen. */
  constructor(spec, isOperator, onFile) {
    [this.spec, this.#isOperator] = [spec, isOperator];
    const example = exampleShape(spec, isOperator);
    const holdsPixels = /FP|UINT8/.test(spec.datatype) && canReadBytes(spec.datatype);
    this.#axes = holdsPixels && axesOf(example, isOperator);
    const scalings = Object.entries(SCALINGS).filter(
      ([key]) => spec.datatype !== "UINT8" || key === "bytes",
    );
    this.typed = group(field("Values, repeated to fill it", { name: "values" }));
    this.scaling = group(
      select(
        "Its pixels become",
        "scaling",
        Object.fromEntries(scalings.map(([key, [title]]) => [key, title])),
      ),
      checkBox("isBlueFirst", false, "Blue first (BGR)"),
    );
    const kinds = `Or ${this.#axes ? "a picture, or " : ""}a .npy, .npz or JSON file`;
    this.element = h(
      "fieldset.tensor",
      h("legend", h("b", h("bdi", spec.name)), ` ${spec.datatype} ${this.signature}`),
      field("Shape", { name: "shape" }),
      this.typed,
      this.scaling,
      field(kinds, { name: "file", type: "file" }),
      this.#origin,
    );
    const { file, shape } = this.element.elements;
    shape.oninput = () => (this.#isShapeTyped = true);
    file.onchange = () => {
      if (file.files.length) onFile(file.files[0]);
      file.value = ""; // The line below it says where the values come from.
    };
    this.#clear();
  }

  /** Its shape, with a question mark for each size that the model leaves open. */
  get signature() {
    return listed(this.spec.shape.map((side) => (side < 0 ? "?" : side)));
  }

  get hasGuessedSizes() {
    return !this.#array && this.spec.shape.some((side) => side < 0);
  }

  setArray(array, fileName) {
    const isTooWide = array.datatype === "FP64" && this.spec.datatype === "FP32"; // NumPy's default
    this.#set(isTooWide ? narrowed(array) : array, null, array.shape, fileName);
  }

  async setPicture(file) {
    if (!this.#axes) throw new Error("it is a picture, and this input takes none");
    const bitmap = await decoded(file);
    const shape = this.#isShapeTyped
      ? parseShape(this.element.elements.shape.value)
      : this.#shapeFor(bitmap);
    this.#set(null, bitmap, shape, file.name);
  }

  /** What was shown before stays, and will be sent. */
  refuse(fileName, reason) {
    this.#origin.querySelector(".alarm")?.remove();
    this.#origin.append(h("span.alarm.line", h("bdi", fileName), ` is not used: ${reason}`));
  }

  /** Returns an input as tensors.js has it, with a picture's `canvas`. `number` is its place. */
  tensor(number) {
    const { shape, values, scaling, isBlueFirst } = this.element.elements;
    const { name, datatype } = this.spec;
    if (this.#array) return this.#array;
    const sides = parseShape(shape.value);
    if (!this.#bitmap) return fromValues(this.spec, sides, values.value);
    if (sides.length !== 4 || !sizeOf(sides) || ![1, 3].includes(sides[this.#axes.channels])) {
      throw new Error(
        `a picture needs a shape such as ${exampleShape(this.spec, this.#isOperator).join(", ")}`,
      );
    }
    const options = { scaling: scaling.value, isBlueFirst: isBlueFirst.checked };
    const made = toTensor(this.#bitmap, sides, this.#axes, datatype, options);
    const [file, bytes] = [`input${number}.npy`, new Uint8Array(made.values.buffer)];
    return { name, shape: sides, datatype, ...made, bytes, file, python: `np.load("${file}")` };
  }

  /** The open sides follow the picture, in the multiples that most models need. */
  #shapeFor(bitmap) {
    const [shape, { height, width }] = [exampleShape(this.spec, this.#isOperator), this.#axes];
    const [fixedHeight, fixedWidth] = [height, width].map((axis) =>
      Math.max(this.spec.shape[axis], 0),
    );
    const scale =
      fixedHeight / bitmap.height ||
      fixedWidth / bitmap.width ||
      Math.min(1, LONGEST_PICTURE_SIDE / Math.max(bitmap.height, bitmap.width));
    const side = (pixels) =>
      SIDE_MULTIPLE * Math.max(1, Math.round((scale * pixels) / SIDE_MULTIPLE));
    shape[height] = fixedHeight || side(bitmap.height);
    shape[width] = fixedWidth || side(bitmap.width);
    return shape;
  }

  #clear() {
    this.#isShapeTyped = false;
    const shape = exampleShape(this.spec, this.#isOperator);
    this.#set(null, null, shape);
    this.element.elements.values.value = exampleValues(this.spec)
      .slice(0, Math.max(sizeOf(shape), 1))
      .join(", ");
  }

  #set(array, bitmap, sides, fileName) {
    const { shape } = this.element.elements;
    [this.#array, this.#bitmap] = [array, bitmap];
    Object.assign(shape, { value: sides.join(", "), readOnly: Boolean(array) });
    reveal(this.typed, !fileName);
    reveal(this.scaling, Boolean(bitmap));
    const clear = button("Clear", () => (this.#clear(), shape.focus()), ".link");
    show(this.#origin);
    if (fileName)
      show(this.#origin, bitmap ? "Resized from " : "From ", h("bdi", fileName), ". ", clear);
  }
}

/** A batch of one short text or sound, or one picture, whose channels an operator has last. */
function exampleShape({ shape, datatype }, isOperator) {
  const isChannelsLast = [1, 3].includes(shape[3]) && !isOperator;
  const picture = isOperator
    ? [1, 32, 32, 3]
    : isChannelsLast
      ? [1, 224, 224, 3]
      : [1, 3, 224, 224];
  const batchAxis = shape[0] === 1 ? 0 : shape.indexOf(-1);
  const length = shape.length === 2 && datatype.startsWith("FP") ? 512 : 16;
  const example = (axis) => (shape.length === 4 ? picture[axis] : axis === batchAxis ? 1 : length);
  return shape.map((side, axis) => (side < 0 ? example(axis) : side));
}

/** Most integers are tokens or masks, where 1 is valid. Some encoders know one token type only. */
function exampleValues({ name, datatype }) {
  if (/^(sr|sampl(e|ing)_rate)$/.test(name)) return [SAMPLE_RATE];
  if (datatype.startsWith("FP")) return [0, 0.25, 0.5, 0.75, 1];
  return /type|segment|index/.test(name) ? [0] : [1];
}
