// Reads /metrics, the one route that the console polls: it is not logged, and covers all workers.

import { sum } from "./format.js";

// Label values are names and routes, which hold no quotes.
const SAMPLE = /^packwell_(\w+)(?:\{(.*)\})? (\S+)$/gm;
const LABEL = /(\w+)="([^"]*)"/g;
// Whatever changes who uses which entry also moves one of these.
const STRUCTURE = /^packwell_(cache_|registered|requests_total.*method="(PUT|DELETE)").*/gm;

/** Cumulative counts by upper bound. */
class Histogram extends Map {
  add(bound, count) {
    this.set(bound, (this.get(bound) ?? 0) + count);
  }

  get count() {
    return this.get(Infinity) ?? 0;
  }

  since(earlier) {
    return new Histogram([...this].map(([bound, n]) => [bound, n - (earlier.get(bound) ?? 0)]));
  }

  /** Interpolated within a bucket, as Prometheus does. */
  quantile(share) {
    const rank = share * this.count;
    let [floor, below] = [0, 0];
    for (const [bound, count] of rank > 0 ? this : []) {
      if (bound === Infinity) return floor;
      if (count >= rank) return floor + ((bound - floor) * (rank - below)) / (count - below);
      [floor, below] = [bound, count];
    }
    return NaN;
  }
}

export class Metrics {
  time = performance.now() / 1000;
  latency = new Histogram();
  /** By name, over all versions. */
  runs = new Map();

  constructor(text) {
    const samples = [...text.matchAll(SAMPLE)].map(([, name, labels = "", value]) => ({
      ...Object.fromEntries([...labels.matchAll(LABEL)].map((match) => match.slice(1))),
      name,
      value: Number(value),
    }));
    this.samples = Map.groupBy(samples, (sample) => sample.name);
    this.structure = String(text.match(STRUCTURE));
    for (const { model, le, value } of this.all("inference_seconds_bucket")) {
      const bound = le === "+Inf" ? Infinity : Number(le);
      this.latency.add(bound, value);
      this.#runsOf(model).latency.add(bound, value);
    }
    for (const { model, outcome, value } of this.all("inferences_total")) {
      if (outcome === "failure") this.#runsOf(model).failures += value;
    }
  }

  all(name) {
    return this.samples.get(name) ?? [];
  }

  total(name) {
    return sum(this.all(name), (sample) => sample.value);
  }

  #runsOf(name) {
    if (!this.runs.has(name)) this.runs.set(name, { latency: new Histogram(), failures: 0 });
    return this.runs.get(name);
  }
}
