// The totals at the top of the page.

import { h, percentOf } from "./dom.js";
import { amount, bytes, count, duration, plural } from "./format.js";

export const HISTORY = 30;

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

const rate = (from, to) => to.latency.since(from.latency).count / (to.time - from.time);

/** `history` holds the `time` and `latency` of recent readings, oldest first. */
export function tiles(metrics, history) {
  const total = (name) => metrics.total(name);
  const [stored, saved] = [total("cache_bytes"), total("cache_saved_bytes")];
  const [hits, misses] = [total("cache_hits_total"), total("cache_misses_total")];
  const steps = history.slice(1).map((to, index) => [history[index], to]);
  const recent = metrics.latency.since(history[0].latency);
  const latency = recent.count ? recent : metrics.latency;
  const period = recent.count ? `last ${Math.round(metrics.time - history[0].time)} s` : "all runs";
  return [
    tile("saved", "Memory saved", bytes(saved), `${bytes(stored + saved)} without sharing`),
    tile("stored", "Stored", bytes(stored), plural(total("cache_entries"), "entry", "entries")),
    tile(
      "hits",
      "Hit ratio",
      hits + misses ? `${amount((100 * hits) / (hits + misses))}%` : amount(NaN),
      `${plural(hits, "hit")}, ${plural(misses, "miss", "misses")}`,
    ),
    tile(
      "rate",
      "Runs a second",
      amount(rate(history.at(-2) ?? metrics, metrics)),
      `${count(total("running"))} running, ${count(total("queue_depth"))} waiting`,
      steps.map(([from, to]) => rate(from, to)),
    ),
    tile(
      "latency",
      "Median latency",
      duration(latency.quantile(0.5)),
      latency.count ? `p99 ${duration(latency.quantile(0.99))}, ${period}` : "No runs yet",
      steps.map(([from, to]) => to.latency.since(from.latency).quantile(0.5)),
    ),
  ];
}
