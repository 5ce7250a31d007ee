// Figures from the API's `traffic`, whose latencies are a histogram.

export const since = (earlier, later) => ({
  runs: later.runs - earlier.runs,
  failures: later.failures - earlier.failures,
  queue_seconds: later.queue_seconds - earlier.queue_seconds,
  latency_buckets: later.latency_buckets.map((n, index) => n - earlier.latency_buckets[index]),
});

export const meanWait = ({ queue_seconds, runs, failures }) => queue_seconds / (runs - failures);

/** Interpolates a quantile within its bucket, as Prometheus does. The last bucket has no bound. */
export function quantile({ latency_buckets, runs, failures }, share, bounds) {
  let rank = share * (runs - failures);
  for (const [index, count] of rank > 0 ? latency_buckets.entries() : []) {
    const floor = bounds[index - 1] ?? 0;
    if (count >= rank) return floor + (((bounds[index] ?? floor) - floor) * rank) / count;
    rank -= count;
  }
  return NaN;
}
