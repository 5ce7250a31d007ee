// The table of models and operators, and the description of one.

import { get } from "./api.js";
import { action, badge, byId, h, show, table } from "./dom.js";
import { bytes, count, duration, plural, some, sum } from "./format.js";

const ROWS = 10;
const HEADINGS = ["Name", "Type", "State", "Weights#", "Runs#", "Failed#", "Median#", "p99#"];

export function served(catalogue, metrics, view) {
  const runs = (each) => metrics.runs.get(each.name)?.latency.count ?? 0;
  const found = catalogue.served
    .filter((each) => view.matches(each.name))
    .sort((a, b) => b.failed - a.failed || runs(b) - runs(a));
  if (!found.length) return h("p.empty", view.filter ? "Nothing has such a name." : "None yet.");
  const rows = found.slice(0, view.limit("served", ROWS)).map((each) => {
    const { latency, failures = 0 } = metrics.runs.get(each.name) ?? {};
    return [
      action("details", each.name, each.name),
      each.type ??
        `model, ${some(
          each.versions.toReversed().map((n) => `v${n}`),
          3,
        )}`,
      each.failed
        ? badge("failed", "bad")
        : each.ready
          ? badge("ready", "good")
          : badge("unloaded", "plain"),
      bytes(each.cache?.bytes ?? 0),
      count(runs(each)),
      h(failures ? "b.alarm" : "span", count(failures)),
      duration(latency?.quantile(0.5)),
      duration(latency?.quantile(0.99)),
    ];
  });
  const more = view.more("served", found.length - rows.length, "name");
  return [table(HEADINGS, rows), more && h("p.footer", more)];
}

/** `user` is an operator's name, a model's name, or "name:version". */
export async function describe(user, catalogue) {
  const [name, version] = user.split(":");
  const listed = catalogue.served.find((each) => each.name === name);
  const path = `api/v1/${listed?.type ? "operators" : "models"}/${name}`;
  const body = await get(version ? `${path}?version=${version}` : path).then(
    (described) => description(described, listed?.reason, catalogue),
    (error) => h("p.alarm", error.message),
  );
  show(byId("details-title"), user);
  show(byId("details-body"), body);
  byId("details").showModal();
}

function description(described, reason, { families }) {
  const { name, version, type = "ONNX model", cache, inputs, outputs, parameters = {} } = described;
  const user = version ? `${name}:${version}` : name;
  const blocks = families
    .flatMap((family) => family.shared)
    .filter((block) => block.users.includes(user));
  const others = [...new Set(blocks.flatMap((block) => block.users))].filter(
    (other) => other !== user,
  );
  const facts = {
    Type: type,
    Version: version,
    Cache: cache && `${cache.name}, ${bytes(cache.bytes)}`,
    Key: cache?.key,
    Shares:
      cache &&
      (others.length
        ? `${bytes(sum(blocks, (b) => b.bytes))} with ${some(others, 12)}`
        : "nothing"),
    Parameters: Object.entries(parameters)
      .filter(([, value]) => value !== null)
      .map(
        ([key, value]) =>
          `${key} ${[value].flat().length > 8 ? plural(value.length, "value") : value}`,
      )
      .join("; "),
  };
  const tensor = (role) => (each) => [
    role,
    h("bdi", each.name),
    each.datatype,
    `[${each.shape.join(", ")}]`,
  ];
  return [
    reason && h("p.alarm", reason),
    h(
      "dl",
      Object.entries(facts).map(([term, fact]) => fact && [h("dt", term), h("dd", fact)]),
    ),
    table(
      ["", "Tensor", "Type", "Shape"],
      [...inputs.map(tensor("Input")), ...outputs.map(tensor("Output"))],
    ),
  ];
}
