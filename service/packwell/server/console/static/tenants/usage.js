// Draws the usage that the filters select, and saves its rows as CSV.

import { get, send, withQuery } from "../common/api.js";
import { h, percentOf, save, table } from "../common/dom.js";
import { count, duration, sum } from "../common/format.js";

const HOUR_MS = 3_600_000;
const DAY_MS = 24 * HOUR_MS;
const FIRST_DAYS = 7;
const MEASURES = {
  requests: ["Requests", count],
  failures: ["Failures", count],
  tokens: ["Tokens", count],
  compute_seconds: ["Compute time", duration],
};
// A bar is an hour, a day or a month. Each is named by so many characters of a time in ISO 8601.
const PERIODS = [
  { mostDays: 3, name: "Hour", characters: 13, stepMs: HOUR_MS },
  { mostDays: 92, name: "Day", characters: 10, stepMs: DAY_MS },
  { mostDays: Infinity, name: "Month", characters: 7, stepMs: DAY_MS },
];

const iso = (ms) => new Date(ms).toISOString();
const readable = (period) => period.replace(/T(\d\d)/, " $1:00");

export class Usage {
  #fields;

  constructor(form) {
    this.#fields = form.elements;
    const { from, through } = this.#fields;
    from.value = iso(Date.now() - (FIRST_DAYS - 1) * DAY_MS).slice(0, 10);
    through.value = iso(Date.now()).slice(0, 10);
    from.max = through.max = iso(Date.now() + 366 * DAY_MS).slice(0, 10);
  }

  /** A failure here, as when a bucket is down, is no outage of the page. */
  async read() {
    try {
      const query = this.#query();
      const { hours } = await get("api/v1/usage/hours", query);
      return hours.length
        ? drawn(hours, query, this.#fields.measure.value)
        : h("p.empty", "No calls were made then.");
    } catch (error) {
      return h("p.empty.alarm", error.message);
    }
  }

  async save() {
    const [query, pages] = [{ ...this.#query(), format: "csv", limit: 10_000 }, []];
    const name = `usage-${this.#fields.from.value}-to-${this.#fields.through.value}.csv`;
    for (let after = ""; after !== null;) {
      const page = await send("GET", withQuery("api/v1/usage", { ...query, after }));
      pages.push(page.response);
      after = page.getResponseHeader("packwell-next");
    }
    save(name, ...pages);
  }

  #query() {
    const { from, through, key, model } = this.#fields;
    if (!from.validity.valid || !through.validity.valid || from.value > through.value) {
      throw new Error("Choose a first day, and a last day that is not before it.");
    }
    const until = iso(through.valueAsNumber + DAY_MS);
    return {
      since: from.value,
      until,
      key: key.value.trim(),
      model: model.value.trim().split(":")[0],
    };
  }
}

function drawn(hours, { since, until }, measure) {
  const [start, end] = [since, until].map(Date.parse);
  const { name, characters, stepMs } = PERIODS.find(
    ({ mostDays }) => end - start <= mostDays * DAY_MS,
  );
  const periods = new Map();
  for (let ms = start; ms < end; ms += stepMs) periods.set(iso(ms).slice(0, characters), []);
  for (const each of hours) periods.get(each.hour.slice(0, characters)).push(each);

  const figures = (some) =>
    Object.entries(MEASURES).map(([key, [, format]]) => format(sum(some, (each) => each[key])));
  const used = [...periods].filter(([, own]) => own.length).reverse();
  const rows = [
    [h("b", "All"), ...figures(hours)],
    ...used.map(([period, own]) => [readable(period), ...figures(own)]),
  ];
  const headings = [name, ...Object.values(MEASURES).map(([label]) => `${label}#`)];
  return [chart(periods, measure, name), table(headings, rows)];
}

function chart(periods, measure, periodName) {
  const [label, format] = MEASURES[measure];
  const values = [...periods].map(([period, own]) => [
    readable(period),
    sum(own, (each) => each[measure]),
  ]);
  const highest = Math.max(...values.map(([, value]) => value));
  const bar = ([period, value]) =>
    h("i", { title: `${period}: ${format(value)}`, style: { height: percentOf(value, highest) } });
  const caption = `${label} in each ${periodName.toLowerCase()}, at most ${format(highest)}`;
  return h(
    "figure.chart",
    h("figcaption.quiet", caption),
    h("div.columns", { role: "img", "aria-label": caption }, values.map(bar)),
    h("div.axis.quiet", h("span", values[0][0]), h("span", values.at(-1)[0])),
  );
}
