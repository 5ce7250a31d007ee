// The description of a model's version or an operator, and the changes to it.

import { change } from "./access.js";
import { get, withQuery } from "./api.js";
import { confirm, openDialog } from "./dialog.js";
import { h, table } from "./dom.js";
import { bytes, count, labelOf, plural, some } from "./format.js";

/** `label` is an operator's name, or a model's "name:version". */
export async function describe(label) {
  const [name, version] = label.split(":");
  const path = `api/v1/${version ? "models" : "operators"}/${name}`;
  const described = await get(path, { version });
  const [family, reason] = await Promise.all([
    described.cache?.bytes && get(`api/v1/families/${name}`, { version, limit: 9 }),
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
  const tensors = [...described.inputs.map(tensor("Input")), ...described.outputs.map(tensor("Output"))];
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
      h("div.choices", changes(described, path)),
    ],
  });
}

function facts(described, label, family) {
  const { type = "ONNX model", versions, cache, adapter, rare_path, parameters = {} } = described;
  const { precision, narrowed } = described;
  const others = family && family.members.map(labelOf).filter((other) => other !== label);
  const more = family && family.size - 1 - others.length;
  const brief = (value) => ([value].flat().length > 8 ? plural(value.length, "value") : value);
  return {
    Type: type,
    Versions: versions && some(versions.toReversed(), 12),
    "Adapter on": adapter && `${adapter.base}:${adapter.base_version}`,
    Precision: precision && `${precision}, in ${count(narrowed)} layers and tables`,
    Cache: cache && `${cache.name}, ${bytes(cache.bytes)}`,
    Key: cache?.key,
    Family:
      family && (others.join(", ") + (more ? ` and ${count(more)} more` : "") || "shares nothing"),
    "Rare path": rare_path && some(rare_path, 8),
    Parameters: Object.entries(parameters)
      .filter(([, value]) => value !== null)
      .map(([key, value]) => `${key} ${brief(value)}`)
      .join("; "),
  };
}

function changes({ name, version, versions, ready }, path) {
  const kept = "Weights that others use stay. This cannot be undone.";
  const repository = (verb) => async () => {
    await change("POST", `v2/repository/models/${name}/${verb}`);
    return `${name} is ${verb}ed.`;
  };
  const load = () =>
    openDialog({
      title: `Load ${name}`,
      content: h("p", "This serves it again. If it has files in --models, they are read anew."),
      button: "Load",
      perform: repository("load"),
    });
  const unload = () => {
    const consequence = `Calls to any version of ${name} fail until it is loaded again.`;
    return confirm(`Unload ${name}`, consequence, "Unload", repository("unload"));
  };
  // Versions are deleted one at a time, so that one added meanwhile is not deleted unasked.
  const remove = (what, numbers) => () =>
    confirm(`Delete ${name}`, `This deletes ${what}. ${kept}`, "Delete", async () => {
      for (const number of numbers) await change("DELETE", withQuery(path, { version: number }));
      return `Deleted ${what}.`;
    });
  const all = versions && `versions ${versions.join(", ")} of ${name}`;
  return [
    ready ? button("Unload…", unload) : button("Load…", load),
    version
      ? button("Delete this version…", remove(`version ${version} of ${name}`, [version]))
      : button("Delete…", remove(`the operator ${name}`, [null])),
    versions?.length > 1 && button("Delete all versions…", remove(all, versions)),
  ];
}

/** After the change, the description is out of date, and closes. */
function button(label, ask) {
  const element = h("button.change", { type: "button" }, label);
  element.onclick = async () => (await ask()) && element.closest("dialog").close();
  return element;
}
