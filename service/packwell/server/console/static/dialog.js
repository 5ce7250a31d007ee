// Dialogs, each made anew when it opens, and the notices that outlast them.

import { action, byId, h, rememberFocus, show } from "./dom.js";

export const field = (label, attributes) =>
  h("label", label, h("input", { autocomplete: "off", ...attributes }));

export const choice = (name, value, isChecked, ...text) =>
  h("label.choice", h("input", { type: "radio", name, value, checked: isChecked }), h("span", text));

export const NAME = {
  pattern: String.raw`\s*[A-Za-z0-9_\-][A-Za-z0-9._\-]{0,127}\s*`,
  title: "Up to 128 letters, digits, '.', '_' and '-', not starting with a dot",
  required: true,
};

const NOTICE_MS = 15_000;

/** An error stays until it is dismissed. */
export function notify(text, { isError = false, stays = isError } = {}) {
  const notice = h(`p.card${isError ? ".alarm" : ""}`, h("span", text));
  notice.append(action("dismiss", "", "Dismiss", ".link"));
  byId("notices").append(notice);
  if (!stays) setTimeout(() => notice.matches(":focus-within") || notice.remove(), NOTICE_MS);
  return notice;
}

/**
 * Resolves, once it is closed, to whether it was submitted with success.
 *
 * `perform` gets the form's fields. The dialog shows its error, or closes and gives its result as
 * a notice. With `staysOpen`, the dialog shows the result. `setUp` gets the fields at the start.
 */
export function openDialog({ title, content, button, isDanger, staysOpen, setUp, perform }) {
  const restoreFocus = rememberFocus();
  const [output, progress] = [h("output"), h("progress", { hidden: true })];
  const submit = button && h(isDanger ? "button.danger" : "button.primary", button);
  const close = h("button", { type: "button" }, button && !staysOpen ? "Cancel" : "Close");
  const form = h("form", h("h2", title), content, progress, h("div.buttons", close, submit), output);
  const dialog = h("dialog", { "aria-label": title }, form);
  let waiting;

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!progress.hidden) return;
    output.replaceChildren();
    progress.hidden = false;
    progress.removeAttribute("value");
    const label = close.textContent;
    show(close, "Close"); // What has been sent goes on.
    try {
      const result = await perform(form.elements, progress);
      if (staysOpen) output.append(result);
      else {
        if (result) notify(result);
        progress.hidden = true;
        dialog.close("done");
      }
    } catch (error) {
      if (dialog.open) output.append(h("span.alarm", error.message));
      else notify(`${title}: ${error.message}`, { isError: true });
    }
    progress.hidden = true;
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
      if (!progress.hidden) waiting = notify(`${title}: still under way…`, { stays: true });
      dialog.remove();
      restoreFocus();
      resolve(dialog.returnValue === "done");
    };
  });
}

/** Asks before what cannot be undone. The focus starts on Cancel. */
export const confirm = (title, consequence, button, perform = () => {}) =>
  openDialog({ title, content: h("p", consequence), button, isDanger: true, perform });
