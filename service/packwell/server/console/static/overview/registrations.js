// The table of model versions and operators.

import { isKey } from "../common/access.js";
import { action, badge, h, pager, table } from "../common/dom.js";
import { bytes, count, duration, labelOf, purposeOf } from "../common/format.js";
import { meanWait, quantile } from "./latency.js";

const TONES = { ready: "good", failed: "bad", unloaded: "plain" };
const TRAFFIC = ["Calls#", "Failed#", "Mean wait#", "Median#", "p99#"];
const STORAGE = ["Held in", "Cache", "Own#", "Shared#"];

export const states = (counts) =>
  Object.keys(TONES)
    .filter((state) => counts[state])
    .map((state) => `${count(counts[state])} ${state}`)
    .join(", ");

export function registrations(page, search) {
  if (!page.total) return h("p.empty", search ? "Nothing has such a name." : firstSteps());
  const rows = page.registrations.map((each) => {
    const label = labelOf(each);
    return [
      action("details", label, label, ".link"),
      [purposeOf(each), !each.is_default && h("span.quiet", ", not the default")],
      badge(each.state, TONES[each.state]),
      ...(isKey() ? [] : storage(each)),
      ...traffic(each.traffic, page.latency_bounds),
      each.state === "ready" && action("try", label, "Try", "", { "aria-label": `Try ${label}` }),
    ];
  });
  const headings = ["Name", "Type", "State", ...(isKey() ? [] : STORAGE), ...TRAFFIC, "#"];
  return [table(headings, rows), pager("models", page)];
}

const firstSteps = () => [
  "There are no models yet.",
  h(
    "span.change",
    " Upload a Hugging Face folder, or run ",
    h("code", "packwell push NAME hf://ORG/MODEL"),
    ".",
  ),
];

const storage = ({ location, cache, own_bytes, shared_bytes }) => [
  location,
  cache,
  bytes(own_bytes),
  bytes(shared_bytes),
];

/** A key is not told the traffic of its bases. */
function traffic(counts, bounds) {
  if (!counts) return TRAFFIC.map(() => duration(NaN));
  return [
    count(counts.runs),
    h(counts.failures ? "b.alarm" : "span", count(counts.failures)),
    duration(meanWait(counts)),
    ...[0.5, 0.99].map((share) => duration(quantile(counts, share, bounds))),
  ];
}
