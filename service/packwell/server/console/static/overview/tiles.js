// The totals at the top of the page.

import { action, h, percentOf } from "../common/dom.js";
import { amount, bytes, count, duration, entries, plural, sum } from "../common/format.js";
import { meanWait, quantile, since } from "./latency.js";

const HISTORY = 30;
const CAUSES = {
  400: "with bad input",
  401: "without a valid token",
  403: "forbidden",
  404: "to an unknown or unloaded name",
  413: "too large",
  429: "past a key's rate",
  500: "for an internal error",
  503: "for lack of room or time",
};

function tile(id, label, value, note, series) {
  const figure = h("div.figure", h("b", value), series && bars(series));
  return h("div.card.tile", { id }, h("h2", label), figure, h("p.quiet", note));
}

function bars(series) {
  const values = [...Array(HISTORY - series.length).fill(0), ...series.map((value) => value || 0)];
  const highest = Math.max(...values);
  const bar = (value) => h("i", { style: { height: percentOf(value, highest) } });
  return h("span.bars", { "aria-hidden": true }, values.map(bar));
}

function weights(caches, damaged) {
  const total = (name) => sum(caches, (cache) => cache[name]);
  const [stored, unused, saved] = ["bytes", "unused_bytes", "bytes_saved_total"].map(total);
  const [hits, misses] = [total("hits"), total("misses")];
  const unshared = stored - unused + saved;
  const ratio = hits + misses ? `${amount((100 * hits) / (hits + misses))}%` : amount(NaN);
  const leftOut =
    damaged > 0 && h("span.alarm", `, not counting ${plural(damaged, "damaged cache")}`);
  const most = caches.toSorted((a, b) => b.unused_bytes - a.unused_bytes)[0];
  const contents = [
    entries(total("entries")),
    leftOut,
    unused > 0 && [
      `, ${bytes(unused)} unused since a deletion `,
      action("pruneCache", most.name, "Prune…", ".link.change"),
    ],
  ];
  return {
    saved: tile("saved", "Saved by sharing", bytes(saved), [
      `${bytes(unshared)} without it`,
      leftOut && leftOut.cloneNode(true),
    ]),
    stored: tile("stored", "Stored", bytes(stored), contents),
    hits: tile(
      "hits",
      "Hit ratio",
      ratio,
      `${plural(hits, "hit")}, ${plural(misses, "miss", "misses")}`,
    ),
  };
}

function merged({ runs, tenants, runs_saved }) {
  const alone = runs + runs_saved;
  const note =
    `${plural(runs, "run")} in place of ${count(alone)}; ` +
    `models in a run: ${amount(tenants / runs)}`;
  const share = runs ? `${amount((100 * runs_saved) / alone)}% of runs` : amount(NaN);
  return tile("merged", "Saved by merging", share, runs ? note : "No run could be shared yet");
}

function refused(refusals) {
  const causes = Object.entries(refusals).map(
    ([status, n]) => `${count(n)} ${CAUSES[status] ?? `with status ${status}`}`,
  );
  const total = sum(Object.values(refusals), (n) => n);
  return tile(
    "refused",
    "Refused calls",
    count(total),
    causes.join(", ") || "Since the server started",
  );
}

function memory({ budget, loaded_bytes, loaded_models, loads, evictions }) {
  const moves = `${plural(loads, "load")}, ${plural(evictions, "eviction")}`;
  if (budget === null) return tile("memory", "Memory budget", "None", moves);
  const note = `${bytes(loaded_bytes)} in ${plural(loaded_models, "model")}; ${moves}`;
  return tile("memory", "Memory budget", bytes(budget), note);
}

export class Tiles {
  /** The `time` and `traffic` of recent readings, oldest first. */
  #history = [];

  of(overview) {
    const { saved, stored, hits } = weights(
      overview.caches,
      Object.keys(overview.damaged_caches).length,
    );
    const [rate, latency] = this.#speed(overview);
    return [
      saved,
      merged(overview.merging),
      stored,
      memory(overview.memory),
      rate,
      latency,
      refused(overview.refusals),
      hits,
    ];
  }

  #speed({ traffic, running, waiting, latency_bounds }) {
    const now = { time: performance.now() / 1000, traffic };
    // Counts fall when the server restarts, or a name is deleted.
    const step = this.#history.length && since(this.#history.at(-1).traffic, traffic);
    const hasFallen = step && Math.min(step.failures, ...step.latency_buckets) < 0;
    const history = (this.#history = [...(hasFallen ? [] : this.#history.slice(-HISTORY)), now]);

    const steps = history.slice(1).map((to, index) => ({
      seconds: to.time - history[index].time,
      ...since(history[index].traffic, to.traffic),
    }));
    const rates = steps.map(({ runs, seconds }) => runs / seconds);
    const recent = since(history[0].traffic, traffic);
    const shown = recent.runs > recent.failures ? recent : traffic;
    const seconds = Math.ceil(now.time - history[0].time);
    const period = shown === recent ? `last\u00a0${seconds}\u00a0s` : "all calls";
    const at = (share, runs = shown) => quantile(runs, share, latency_bounds);
    const tail = `p99 ${duration(at(0.99))}, mean wait ${duration(meanWait(shown))}, ${period}`;
    const queue = `${count(running)} running, ${count(waiting)} waiting`;
    const medians = steps.map((each) => at(0.5, each));
    return [
      tile("rate", "Calls a second", amount(rates.at(-1)), queue, rates),
      tile(
        "latency",
        "Median latency",
        duration(at(0.5)),
        at(1) ? tail : "No answers yet",
        medians,
      ),
    ];
  }
}
