// The table of model versions and operators.

import { action, badge, h, pager, table } from "./dom.js";
import { bytes, count, duration, labelOf } from "./format.js";
import { meanWait, quantile } from "./latency.js";

const NUMBERS = ["Own", "Shared", "Runs", "Failed", "Mean wait", "Median", "p99"];
const TONES = { ready: "good", failed: "bad", unloaded: "plain" };

export const states = (counts) =>
  Object.keys(TONES)
    .filter((state) => counts[state])
    .map((state) => `${count(counts[state])} ${state}`)
    .join(", ");

export function registrations(page, search) {
  if (!page.total) return h("p.empty", search ? "Nothing has such a name." : "None yet.");
  const rows = page.registrations.map((each) => {
    const [label, { traffic }] = [labelOf(each), each];
    return [
      action("details", label, label, ".link"),
      each.kind === "model" ? "model" : each.type,
      badge(each.state, TONES[each.state]),
      bytes(each.own_bytes),
      bytes(each.shared_bytes),
      count(traffic.runs),
      h(traffic.failures ? "b.alarm" : "span", count(traffic.failures)),
      duration(meanWait(traffic)),
      ...[0.5, 0.99].map((share) => duration(quantile(traffic, share, page.latency_bounds))),
      each.state === "ready" && action("try", label, "Try", "", { "aria-label": `Try ${label}` }),
    ];
  });
  const headings = ["Name", "Type", "State", ...NUMBERS.map((text) => `${text}#`), "#"];
  return [table(headings, rows), pager("models", page)];
}
