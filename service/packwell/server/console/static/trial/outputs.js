// Shows an output tensor: its first values, its highest, their range, and a picture if it is one.

import { h } from "../common/dom.js";
import { count } from "../common/format.js";
import { npyOf } from "./array_files.js";
import { fromTensor } from "./pictures.js";
import { saving } from "./snippets.js";
import { listed } from "./tensors.js";

const SHOWN_VALUES = 12;
const SHOWN_SCORES = 5;
const SMALLEST_SHOWN_WIDTH = 64;

const brief = (value) =>
  typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(6)) : value;

/** `inputCanvas` has the picture that went in, if one did. */
export function output(tensor, isChannelsLast, inputCanvas) {
  const { name, shape, datatype, values } = tensor;
  const range = rangeOf(values);
  const rest = values.length - SHOWN_VALUES;
  const first = Array.from(values.slice(0, SHOWN_VALUES), brief).join(", ");
  const span = range[0] <= range[1] && `, from ${brief(range[0])} to ${brief(range[1])}`;
  const isScores = rest > 0 && span && datatype.includes("F") && shape.includes(values.length);
  const canvas = fromTensor(tensor, range, isChannelsLast);
  return h(
    "figure",
    h("figcaption", h("b", h("bdi", name)), ` ${datatype} ${listed(shape)}`, span),
    isScores && h("p", "The highest are at ", highest(values)),
    h("code", first, rest > 0 && ` and ${count(rest)} more`),
    canvas && sideBySide({ Input: inputCanvas && copyOf(inputCanvas), Output: canvas }),
    h(
      "p",
      saving(`${name.replace(/[^\w.-]+/g, "_").slice(0, 60)}.npy`, () => npyOf(tensor)),
    ),
  );
}

function rangeOf(values) {
  let [least, most] = [Infinity, -Infinity];
  for (const each of values) {
    const value = Number(each);
    if (Number.isFinite(value)) [least, most] = [Math.min(least, value), Math.max(most, value)];
  }
  return [least, most];
}

function highest(values) {
  const indices = [...values.keys()].filter((index) => !Number.isNaN(Number(values[index])));
  const best = indices.sort((a, b) => values[b] - values[a]).slice(0, SHOWN_SCORES);
  return best.map((index) => `${index} (${brief(values[index])})`).join(", ");
}

function copyOf(canvas) {
  const copy = canvas.cloneNode();
  copy.getContext("2d").drawImage(canvas, 0, 0);
  return copy;
}

/** The pictures have one scale, which is their own unless they are tiny or do not fit. */
function sideBySide(canvases) {
  const shown = Object.entries(canvases).filter(([, canvas]) => canvas);
  const scale = Math.ceil(SMALLEST_SHOWN_WIDTH / Math.min(...shown.map(([, { width }]) => width)));
  const figure = ([role, canvas]) =>
    h(
      "figure",
      { style: { "flex-basis": `${scale * canvas.width}px` } },
      canvas,
      h("figcaption.quiet", `${role}, ${canvas.width} × ${canvas.height}`),
    );
  return h(scale > 1 ? "div.pictures.enlarged" : "div.pictures", shown.map(figure));
}
