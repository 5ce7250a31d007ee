// The form of one task. It sends the same input to each of the models that are compared.

import { call } from "../common/api.js";
import { button, h } from "../common/dom.js";
import { duration, labelOf, plural } from "../common/format.js";
import { Picker } from "../common/picker.js";
import { dataUrl, preview } from "./pictures.js";
import { saving } from "./snippets.js";
import { taskSnippets } from "./task_snippets.js";
import { tasksOf } from "./tasks.js";

const MOST_MODELS = 6;

export function taskForms(model) {
  const { task } = model;
  const brief = task && {
    kind: task.kind,
    label_count: task.labels.length,
    takes_pictures: task.max_tokens === null,
  };
  return tasksOf(brief).map((each) => new TaskForm(model, each));
}

class TaskForm {
  #task;
  #fields;
  /** The precision of each model, by its label. The first is the dialog's own. */
  #models = new Map();
  #others = h("div.choices");
  #picker;
  #add = button("Add", () => this.#addChosen());

  constructor(model, task) {
    [this.#task, this.title, this.#fields] = [task, task.title, h("div.stack", task.fields())];
    this.#models.set(labelOf(model), model.precision);
    this.content = [this.#fields, this.#comparison(model.name)];
  }

  async run() {
    this.#addChosen();
    const values = {};
    for (const input of this.#fields.querySelectorAll("[name]")) {
      values[input.name] = input.files ? [...input.files] : input.value;
    }
    const [body, files] = [this.#task.body(values), values.pictures ?? []];
    const previews = await Promise.all(files.map(preview));
    const urls = new Map(await Promise.all(files.map(async (file) => [file, await dataUrl(file)])));
    const columns = [];
    // In turn, so that no model's time holds a wait for another.
    for (const [model, precision] of [...this.#models]) {
      const text = JSON.stringify({ model, ...body }, (_, value) => urls.get(value) ?? value);
      columns.push({ model, precision, ...(await timed(`v1/${this.#task.route}`, text)) });
    }
    if (columns.length === 1 && columns[0].error) throw columns[0].error;
    const column = (each, index) => this.#column(each, values, index ? columns[0].answer : null);
    return h(
      "div.result",
      previews.length > 0 && h("div.pictures.small", previews),
      h("div.compared", columns.map(column)),
      taskSnippets(this.#task.route, { model: columns[0].model, ...body }),
    );
  }

  #column({ model, precision, answer, error, seconds }, values, first) {
    const heading = h("h3", model, precision && h("span.quiet", ` ${precision}`));
    if (error) return h("section", heading, h("p.alarm", error.message));
    const [items, tokens] = [answer.data ?? answer.results, answer.usage.total_tokens];
    return h(
      "section",
      heading,
      this.#task.show(answer, values, first),
      items.some((item) => item.truncated) &&
        h("p.warm", "A text is too long for this model, which read only a part of it."),
      h(
        "p.quiet",
        `Answered in ${duration(seconds)}`,
        tokens > 0 && `, on ${plural(tokens, "token")}`,
        ". ",
        saving("answer.json", () => JSON.stringify(answer)),
      ),
    );
  }

  #comparison(name) {
    const [own] = this.#models.keys();
    const isComparable = (row) =>
      row.state === "ready" && labelOf(row) !== own && tasksOf(row.task).includes(this.#task);
    this.#picker = new Picker("Another model or version", "Choose one", {}, isComparable);
    const details = h(
      "details",
      h("summary", "Compare with other tenants, versions or precisions"),
      h("div.stack", this.#picker.element, h("div.choices", this.#add, this.#others)),
    );
    details.addEventListener("toggle", () => this.#picker.load(name), { once: true });
    return details;
  }

  #addChosen() {
    const { chosen, list } = this.#picker;
    if (!chosen || this.#models.size === MOST_MODELS) return;
    this.#models.set(labelOf(chosen), chosen.precision);
    list.value = "";
    this.#showOthers();
  }

  #showOthers() {
    const remove = (label) => () => {
      this.#models.delete(label);
      this.#showOthers();
      this.#add.focus();
    };
    const chip = (label) =>
      Object.assign(button(`${label} ×`, remove(label), ".chip"), { ariaLabel: `Remove ${label}` });
    this.#others.replaceChildren(...[...this.#models.keys()].slice(1).map(chip));
    this.#add.ariaDisabled = this.#models.size === MOST_MODELS ? "true" : null;
  }
}

/** Resolves to the `answer` and its `seconds`, or to the `error`. */
async function timed(path, body) {
  const started = performance.now();
  try {
    const answer = await call("POST", path, { body });
    return { answer, seconds: (performance.now() - started) / 1000 };
  } catch (error) {
    return { error };
  }
}
