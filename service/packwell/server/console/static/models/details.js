// The description of a model's version or an operator.

import { isKey } from "../common/access.js";
import { find, get } from "../common/api.js";
import { openDialog } from "../common/dialog.js";
import { h, table } from "../common/dom.js";
import { bytes, count, labelOf, plural, some } from "../common/format.js";
import { changes } from "./changes.js";
import { defaultOf, pathOf, whyOnlyTensors } from "./model.js";

/** `label` is an operator's name, or a model's "name:version". */
export async function describe(label) {
  const [name, version] = label.split(":");
  const described = await get(pathOf(name, Boolean(version)), { version });
  const [family, reason] = await Promise.all([
    !isKey() && described.cache?.bytes && find(`api/v1/families/${name}`, { version, limit: 9 }),
    get(`v2/models/${name}/versions/${version ?? 1}/ready`).then(
      () => null,
      (error) => error.message,
    ),
  ]);
  const tensor = (role) => (each) => [
    role,
    h("bdi", each.name),
    each.datatype,
    `[${each.shape.join(", ")}]`,
  ];
  const tensors = [
    ...described.inputs.map(tensor("Input")),
    ...described.outputs.map(tensor("Output")),
  ];
  const terms = Object.entries(facts(described, label, family));
  return openDialog({
    title: label,
    content: [
      reason && h("p.alarm", reason),
      h(
        "dl",
        terms.map(([term, fact]) => fact && [h("dt", term), h("dd", fact)]),
      ),
      table(["", "Tensor", "Type", "Shape"], tensors),
      h("div.choices", changes(described)),
    ],
  });
}

function facts(described, label, family) {
  const { type, task, versions, promoted, cache, adapter, rare_path, parameters = {} } = described;
  const { precision, narrowed } = described;
  const others = family && family.members.map(labelOf).filter((other) => other !== label);
  const more = family && family.size - 1 - others.length;
  const brief = (value) => ([value].flat().length > 8 ? plural(value.length, "value") : value);
  return {
    Type: type ?? task?.kind.replaceAll("_", " ") ?? "a model on tensors",
    "Only tensors": whyOnlyTensors(described),
    Labels: task && some(task.labels, 12),
    "Longest text": task?.max_tokens ? plural(task.max_tokens, "token") : null,
    Versions: versions && some(versions.toReversed(), 12),
    Default:
      versions &&
      `version ${defaultOf(described)}, ` +
        `${promoted ? "until another is promoted" : "and then each new one"}`,
    "Adapter on": adapter?.base && `${adapter.base}:${adapter.base_version}`,
    Precision: precision && `${precision}, in ${count(narrowed)} layers and tables`,
    Cache: cache && `${cache.name}, ${bytes(cache.bytes)}`,
    Key: cache?.key,
    Family: family
      ? others.join(", ") + (more ? ` and ${count(more)} more` : "") || "shares nothing"
      : null,
    "Rare path": rare_path && some(rare_path, 8),
    Parameters: Object.entries(parameters)
      .filter(([, value]) => value !== null)
      .map(([key, value]) => `${key} ${brief(value)}`)
      .join("; "),
  };
}
