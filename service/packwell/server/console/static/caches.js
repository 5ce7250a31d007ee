// The table of caches.

import { action, badge, h, table } from "./dom.js";
import { bytes, count } from "./format.js";

const COUNTERS = ["Entries", "Hits", "Misses", "Rejected", "Restored", "Rebuilt"];
const ALARMING = ["Rejected", "Rebuilt"];
const TONES = { open: "good", soft: "warm", hard: "plain" };

export function caches(listed) {
  const headings = [
    "Name",
    "State",
    ...["Stored", "Saved", ...COUNTERS].map((text) => `${text}#`),
    "#",
  ];
  return table(
    headings,
    listed.map((cache) => [
      h("b", cache.name),
      badge(cache.state, TONES[cache.state]),
      bytes(cache.bytes) + (cache.max_bytes === null ? "" : ` of ${bytes(cache.max_bytes)}`),
      bytes(cache.bytes_saved),
      ...COUNTERS.map((counter) => {
        const value = cache[counter.toLowerCase()];
        return h(value && ALARMING.includes(counter) ? "b.alarm" : "span", count(value));
      }),
      cache.state !== "hard" && action("finalize", cache.name, "Finalize…", ""),
    ]),
  );
}
