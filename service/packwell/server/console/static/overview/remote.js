// Says whether the bucket answers, and how far this host is behind it.

import { badge, h } from "../common/dom.js";
import { bytes, count, duration } from "../common/format.js";

export function remote({ reachable, behind_seconds, position, store_bytes }) {
  return [
    reachable ? badge("The bucket answers", "good") : badge("The bucket does not answer", "bad"),
    h(
      "span.quiet",
      ` This host is ${duration(behind_seconds)} behind, at change ${count(position)}, ` +
        `and holds ${bytes(store_bytes)}.`,
      !reachable && " It serves what it holds, and refuses changes.",
    ),
  ];
}
