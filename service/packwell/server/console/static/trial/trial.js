// The dialog that tries a model or an operator, on texts, pictures or tensors.

import { get } from "../common/api.js";
import { group, openDialog, reveal, select } from "../common/dialog.js";
import { pathOf } from "../models/model.js";
import { taskForms } from "./task_form.js";
import { TensorForm } from "./tensor_form.js";

export async function tryOut(label) {
  const [name, version] = label.split(":");
  const [described, signature] = await Promise.all([
    get(pathOf(name, Boolean(version)), { version }),
    get(`v2/models/${name}/versions/${version ?? 1}`),
  ]);
  // Each form has a `title`, its `content`, and `run`, which resolves to what is shown.
  const forms = [...taskForms(described), new TensorForm(described, signature)];
  const groups = forms.map((form) => group(form.content));
  const choice = select("Task", "task", { ...forms.map((form) => form.title) });
  const list = choice.lastChild;
  const showChosen = () =>
    groups.forEach((each, index) => reveal(each, index === list.selectedIndex));
  list.onchange = () => {
    showChosen();
    list.form.querySelector("output").replaceChildren();
  };
  showChosen();
  groups[0].querySelector("textarea")?.setAttribute("autofocus", "");
  return openDialog({
    title: `Try ${label}`,
    content: [forms.length > 1 && choice, groups],
    button: "Run",
    staysOpen: true,
    perform: () => forms[list.selectedIndex].run(),
  });
}
