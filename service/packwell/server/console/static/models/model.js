// What the dialogs read from the API's description of a model.

import { some } from "../common/format.js";

export const pathOf = (name, isModel = true) =>
  `api/v1/${isModel ? "models" : "operators"}/${name}`;

/** The version that answers the calls which name none. */
export const defaultOf = ({ promoted, versions }) => promoted ?? versions.at(-1);

/** Names a version, with what its callers rely on. */
export function outline({ version, task, inputs, precision }) {
  const names = inputs.map((input) => input.name);
  const facts = [
    task ? task.kind.replaceAll("_", " ") : `takes ${some(names, 4)}`,
    task?.labels.length > 0 && `labels ${some(task.labels, 6)}`,
    precision,
  ];
  return `version ${version} (${facts.filter(Boolean).join("; ")})`;
}

/** Why a model that is made for texts or pictures takes none, if that is so. */
export function whyOnlyTensors({ task, only_tensors, inputs }) {
  const lacks = (input, what) =>
    inputs.some(({ name }) => name === input) && `it was not uploaded as a folder with its ${what}`;
  return (
    !task &&
    (only_tensors || lacks("input_ids", "tokenizer") || lacks("pixel_values", "image processor"))
  );
}
