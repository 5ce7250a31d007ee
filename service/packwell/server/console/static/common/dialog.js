// Dialogs, each made anew when it opens, and their fields.

import { Activity } from "./activity.js";
import { h, rememberFocus, show } from "./dom.js";
import { notify } from "./notices.js";

export const field = (label, attributes) =>
  h("label", label, h("input", { autocomplete: "off", ...attributes }));

export const textArea = (label, name, text = "", attributes = {}) =>
  h("label", label, h("textarea", { name, rows: 3, dir: "auto", ...attributes }, text));

/** `options` has the text of each value. */
export const select = (label, name, options) =>
  h(
    "label",
    label,
    h(
      "select",
      { name },
      Object.entries(options).map(([value, text]) => h("option", { value }, text)),
    ),
  );

export const choice = (name, value, isChecked, ...text) =>
  h(
    "label.choice",
    h("input", { type: "radio", name, value, checked: isChecked }),
    h("span", text),
  );

export const checkBox = (name, isChecked, text) =>
  h("label.choice", h("input", { type: "checkbox", name, checked: isChecked }), h("span", text));

/** A group of fields that `reveal` can leave out of its form. */
export const group = (...content) => h("fieldset.group", content);

export const reveal = (fields, isShown) => (fields.disabled = fields.hidden = !isShown);

export const NAME = {
  pattern: String.raw`\s*[A-Za-z0-9_\-][A-Za-z0-9._\-]{0,127}\s*`,
  title: "Up to 128 letters, digits, '.', '_' and '-', not starting with a dot",
  required: true,
};

/**
 * Resolves, once it is closed, to whether it was submitted with success.
 *
 * `perform` gets the form's fields and an `Activity`. The dialog shows its error, or closes and
 * gives its result as a notice. With `staysOpen`, the dialog shows the result. `setUp` gets the
 * fields at the start.
 */
export function openDialog({ title, content, button, isDanger, staysOpen, setUp, perform }) {
  const restoreFocus = rememberFocus();
  const [output, activity] = [h("output"), new Activity()];
  const submit = button && h(isDanger ? "button.danger" : "button.primary", button);
  const close = h("button", { type: "button" }, button && !staysOpen ? "Cancel" : "Close");
  const form = h(
    "form",
    h("h2", title),
    content,
    h("div.buttons", close, submit),
    activity.element,
    output,
  );
  const dialog = h(staysOpen ? "dialog.wide" : "dialog", { "aria-label": title }, form);
  let waiting;

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (activity.isUnderWay || !perform) return;
    output.replaceChildren();
    activity.start();
    activity.element.scrollIntoView({ block: "nearest" });
    const label = close.textContent;
    show(close, "Close"); // What has been sent goes on.
    try {
      const result = await perform(form.elements, activity);
      if (staysOpen) output.append(result);
      else {
        if (result) notify(result);
        dialog.close("done");
      }
    } catch (error) {
      if (dialog.open) output.append(h("span.alarm", error.message));
      else notify(`${title}: ${error.message}`, { isError: true });
    }
    activity.end();
    output.scrollIntoView({ block: "nearest" });
    show(close, label);
    waiting?.remove();
    document.dispatchEvent(new Event("changed"));
  };
  close.onclick = () => dialog.close();
  setUp?.(form.elements);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (activity.isUnderWay && !staysOpen) {
        waiting = notify([`${title}: still under way…`, activity.element], { stays: true });
      }
      dialog.remove();
      restoreFocus();
      resolve(dialog.returnValue === "done");
    };
  });
}

/**
 * Keeps a dialog from acting on an old reading. `describe` reads the server, and resolves to what
 * will happen. `check` reads again, and throws if the `element` has had to change.
 */
export async function consequence(describe) {
  const element = h("p", await describe());
  async function check() {
    const now = await describe();
    if (now === element.textContent) return;
    show(element, now);
    throw new Error(
      "That has changed meanwhile, so nothing was done. Read it again, " +
        "and confirm if it still suits.",
    );
  }
  return { element, check };
}

/** Asks before a change, whose `consequence` is described. The focus starts on Cancel. */
export async function confirm(title, describe, button, perform = () => {}, isDanger = true) {
  const { element, check } = await consequence(describe);
  return openDialog({
    title,
    content: element,
    button,
    isDanger,
    perform: () => check().then(perform),
  });
}
