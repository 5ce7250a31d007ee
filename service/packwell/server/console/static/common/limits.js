// A field for a limit on bytes, which is typed in MiB.

import { field } from "./dialog.js";

const MIB = 2 ** 20;
const MOST_MIB = 2 ** 32; // A number holds no more bytes exactly.

export function limitField(label, limit = null) {
  const range = { min: 0, max: MOST_MIB, step: "any" };
  const value = limit === null ? "" : inMiB(limit);
  return field(`${label} in MiB (empty for none)`, {
    name: "limit",
    type: "number",
    ...range,
    value,
  });
}

/** The bytes that the field gives, or null. */
export const limitOf = ({ value }) => (value === "" ? null : Math.round(value * MIB));

/** The shortest number that gives these bytes, which is most likely the one that was typed. */
function inMiB(limit) {
  for (let digits = 0; ; digits++) {
    const value = (limit / MIB).toFixed(digits);
    if (limitOf({ value }) === limit || digits > 6) return value;
  }
}
