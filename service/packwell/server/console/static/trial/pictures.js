// Reads pictures from files, and turns them into tensors and back.

import { h } from "../common/dom.js";
import { TYPES } from "./tensors.js";

const MOST_PIXELS = 2 ** 24;
const PREVIEW_SIDE = 320;
const IMAGENET = { mean: [0.485, 0.456, 0.406], deviation: [0.229, 0.224, 0.225] };

/** The ranges that models are trained on, each with its title and its value for a byte. */
export const SCALINGS = {
  unit: ["0 to 1", (byte) => byte / 255],
  signed: ["-1 to 1", (byte) => byte / 127.5 - 1],
  imagenet: [
    "ImageNet's mean and deviation",
    (byte, c) => (byte / 255 - IMAGENET.mean[c]) / IMAGENET.deviation[c],
  ],
  bytes: ["0 to 255", (byte) => byte],
};

export const isPicture = (file) =>
  file.type.startsWith("image/") || /\.(png|jpe?g|webp|gif|bmp|heic)$/i.test(file.name);

export const decoded = (file) =>
  createImageBitmap(file).catch(() =>
    Promise.reject(new Error(`${file.name} cannot be read as a picture. Use PNG, JPEG or WebP.`)),
  );

/** The server goes by a picture's content, so its type need not be right. */
export const dataUrlStart = (file) =>
  `data:${/^image\/\w+$/.test(file.type) ? file.type : "image/png"};base64,`;

export const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(dataUrlStart(file) + reader.result.split(",").at(-1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

function drawn(bitmap, width, height, label) {
  const canvas = h("canvas", { width, height, role: "img", "aria-label": label });
  const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas;
}

export async function preview(file) {
  const bitmap = await decoded(file);
  const scale = Math.min(1, PREVIEW_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  return h(
    "figure",
    drawn(bitmap, width, height, file.name),
    h("figcaption.quiet", h("bdi", file.name)),
  );
}

/** Returns the axes of the `channels`, `height` and `width`, if it is a shape of pictures. */
export function axesOf(shape, prefersChannelsLast) {
  const [fitsFirst, fitsLast] = [shape[1], shape[3]].map((side) => side === 1 || side === 3);
  if (shape.length !== 4 || !(fitsFirst || fitsLast)) return null;
  const isLast = fitsLast && (prefersChannelsLast || !fitsFirst);
  return isLast ? { height: 1, width: 2, channels: 3 } : { channels: 1, height: 2, width: 3 };
}

/** The sizes of one image, and `at`, which gives the index of a pixel's channel. */
function layoutOf(shape, axes) {
  const [channels, height, width] = [axes.channels, axes.height, axes.width].map(
    (axis) => shape[axis],
  );
  const at = (pixel, c) =>
    axes.channels === 3 ? pixel * channels + c : c * height * width + pixel;
  return { channels, height, width, at };
}

/** Resizes a picture to a shape, and returns the `values` of a batch of it, with its `canvas`. */
export function toTensor(bitmap, shape, axes, datatype, { scaling, isBlueFirst }) {
  const { channels, height, width, at } = layoutOf(shape, axes);
  const canvas = drawn(bitmap, width, height, "The input");
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  const size = channels * height * width;
  const [values, [, scaled]] = [new TYPES[datatype][2](shape[0] * size), SCALINGS[scaling]];
  const grey = (start) => 0.299 * data[start] + 0.587 * data[start + 1] + 0.114 * data[start + 2];
  for (let pixel = 0; pixel < height * width; pixel++) {
    for (let channel = 0; channel < channels; channel++) {
      const colour = isBlueFirst ? 2 - channel : channel;
      values[at(pixel, channel)] = scaled(
        channels === 1 ? grey(4 * pixel) : data[4 * pixel + colour],
        colour,
      );
    }
  }
  for (let item = 1; item < shape[0]; item++) values.copyWithin(item * size, 0, size);
  return { values, canvas };
}

/** Draws a batch's first image, stretched over its range. Returns null if it is no picture. */
export function fromTensor({ name, shape, values }, [least, most], prefersChannelsLast) {
  const axes = values.length > 0 && axesOf(shape, prefersChannelsLast);
  if (!axes) return null;
  const { channels, height, width, at } = layoutOf(shape, axes);
  if (Math.min(height, width) < 2 || height * width > MOST_PIXELS) return null;
  const image = new ImageData(width, height);
  image.data.fill(255);
  for (let pixel = 0; pixel < height * width; pixel++) {
    for (let colour = 0; colour < 3; colour++) {
      const value = Number(values[at(pixel, colour % channels)]);
      image.data[4 * pixel + colour] = (255 * (value - least)) / (most - least);
    }
  }
  const canvas = h("canvas", { width, height, role: "img", "aria-label": `${name} as a picture` });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
