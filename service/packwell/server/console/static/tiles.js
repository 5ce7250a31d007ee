// The totals at the top of the page.

import { h, percentOf } from "./dom.js";
import { amount, bytes, count, duration, entries, plural, sum } from "./format.js";
import { meanWait, quantile, since } from "./latency.js";

const HISTORY = 30;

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

function weights(caches) {
  const total = (name) => sum(caches, (cache) => cache[name]);
  const [stored, unused, saved] = ["bytes", "unused_bytes", "bytes_saved_total"].map(total);
  const [hits, misses] = [total("hits"), total("misses")];
  const unshared = stored - unused + saved;
  const ratio = hits + misses ? `${amount((100 * hits) / (hits + misses))}%` : amount(NaN);
  const contents = [entries(total("entries")), unused > 0 && `, ${bytes(unused)} unused`];
  return [
    tile("saved", "Saved by sharing", bytes(saved), `${bytes(unshared)} without it`),
    tile("stored", "Stored", bytes(stored), contents),
    tile("hits", "Hit ratio", ratio, `${plural(hits, "hit")}, ${plural(misses, "miss", "misses")}`),
  ];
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

  of({ caches, memory: held, traffic, running, waiting, latency_bounds }) {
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
    const period = shown === recent ? `last\u00a0${seconds}\u00a0s` : "all runs";
    const at = (share, runs = shown) => quantile(runs, share, latency_bounds);
    const tail = `p99 ${duration(at(0.99))}, mean wait ${duration(meanWait(shown))}, ${period}`;
    const queue = `${count(running)} running, ${count(waiting)} waiting`;
    const medians = steps.map((each) => at(0.5, each));
    return [
      weights(caches),
      memory(held),
      tile("rate", "Runs a second", amount(rates.at(-1)), queue, rates),
      tile("latency", "Median latency", duration(at(0.5)), at(1) ? tail : "No answers yet", medians),
    ];
  }
}
