// Shows an output: its first values, their range, and a picture if it is one.

import { h } from "./dom.js";
import { count } from "./format.js";
import { listed } from "./tensors.js";

const SHOWN_VALUES = 12;
const MOST_PIXELS = 2 ** 24;

const brief = (value) =>
  typeof value === "number" && !Number.isInteger(value) ? Number(value.toPrecision(6)) : value;

export function output({ name, shape, datatype, values }, isChannelsLast) {
  const range = rangeOf(values);
  const rest = values.length - SHOWN_VALUES;
  const first = Array.from(values.slice(0, SHOWN_VALUES), brief).join(", ");
  const span = range[0] <= range[1] && `, from ${brief(range[0])} to ${brief(range[1])}`;
  return h(
    "figure",
    h("figcaption", h("b", h("bdi", name)), ` ${datatype} ${listed(shape)}`, span),
    h("code", first, rest > 0 && ` and ${count(rest)} more`),
    picture(name, shape, values, range, isChannelsLast),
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

/** The batch's first image, if it is grey or in three colours, stretched over its range. */
function picture(name, shape, values, [least, most], prefersChannelsLast) {
  const [fitsFirst, fitsLast] = [shape[1], shape[3]].map((side) => side === 1 || side === 3);
  if (shape.length !== 4 || !values.length || !(fitsFirst || fitsLast)) return null;
  const isLast = fitsLast && (prefersChannelsLast || !fitsFirst);
  const [channels, height, width] = isLast ? [shape[3], shape[1], shape[2]] : shape.slice(1);
  const pixels = height * width;
  if (Math.min(height, width) < 2 || pixels > MOST_PIXELS) return null;
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < pixels; pixel++) {
    for (let colour = 0; colour < 3; colour++) {
      const channel = colour % channels;
      const value = Number(values[isLast ? pixel * channels + channel : channel * pixels + pixel]);
      image.data[4 * pixel + colour] = (255 * (value - least)) / (most - least);
    }
  }
  const canvas = h("canvas", { width, height, role: "img", "aria-label": `${name} as a picture` });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
