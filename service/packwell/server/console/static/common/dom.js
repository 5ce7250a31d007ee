// Builds and updates elements. Strings only ever become text nodes or attribute values.

import { count } from "./format.js";

const LONGEST_PRESS_MS = 2000;

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("td.number", {title}, ...children)`. The attributes are optional, and false ones left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const { style, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

/** Give `parent` these children. The selection and the keyboard's focus stay where they were. */
export function show(parent, ...children) {
  const restoreFocus = parent.contains(document.activeElement) && rememberFocus();
  update(parent, present(children));
  if (restoreFocus) restoreFocus();
}

let press = null;
window.addEventListener("pointerdown", () => {
  press = new Promise((resolve) => {
    window.onpointerup = window.onpointercancel = () => setTimeout(resolve);
    setTimeout(resolve, LONGEST_PRESS_MS);
  });
});

/** Does as `show` does, but not during a click, which would be lost if its row moved. */
export async function redraw(id, ...children) {
  await press;
  show(byId(id), ...children);
}

function update(parent, children) {
  const existing = [...parent.childNodes];
  for (const surplus of existing.slice(children.length)) surplus.remove();
  children.forEach((child, index) => {
    const [old, wanted] = [existing[index], child instanceof Node ? child : new Text(child)];
    if (!old) parent.append(wanted);
    else if (old.cloneNode().isEqualNode(wanted.cloneNode())) update(old, [...wanted.childNodes]);
    else old.replaceWith(wanted);
  });
}

/** Returns a function that focuses the same button after a redraw, or else that button's list. */
export function rememberFocus() {
  const focused = document.activeElement;
  const list = focused.closest("[tabindex]");
  const isSame = ({ dataset }) =>
    dataset.action === focused.dataset.action && dataset.subject === focused.dataset.subject;
  return () => {
    const twin = () => [...(list?.querySelectorAll("[data-action]") ?? [])].find(isSame);
    (focused.isConnected ? focused : (twin() ?? list))?.focus({ preventScroll: true });
  };
}

/** A button for one of the actions of the page. Only a server that can change shows ".change". */
export const action = (name, subject, label, style = "", attributes = {}) =>
  h(`button${style}`, { "data-action": name, "data-subject": subject, ...attributes }, label);

/** Wraps a task so that calls do nothing while it is under way. */
export function oneAtATime(task) {
  let isUnderWay = false;
  return async (...values) => {
    if (isUnderWay) return;
    isUnderWay = true;
    try {
      return await task(...values);
    } finally {
      isUnderWay = false;
    }
  };
}

/** A button within a dialog, which does not submit it. */
export function button(label, onClick, style = "") {
  const element = h(`button${style}`, { type: "button" }, label);
  element.onclick = oneAtATime(() => onClick(element));
  return element;
}

/** Has the browser save the `parts` of a Blob as a file. */
export function save(name, ...parts) {
  const href = URL.createObjectURL(new Blob(parts));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** A heading that ends in "#" is that of a column of numbers. */
export function table(headings, rows) {
  const labels = headings.map((text) => text.replace("#", ""));
  const style = (column) => (headings[column].endsWith("#") ? ".number" : "");
  const cell = (content, n) => h(`td${style(n)}`, { "data-label": labels[n] }, content);
  const head = labels.map((label, n) => h(`th${style(n)}`, label));
  const body = rows.map((row) => h("tr", row.map(cell)));
  return h("table", h("thead", h("tr", head)), h("tbody", body));
}

/** Buttons that turn the pages of `list`. They are never disabled, which would drop the focus. */
export function pager(list, { offset, limit, total, isEstimate }) {
  const turn = (name, label, isLast) => action(name, list, label, "", { "aria-disabled": isLast });
  const end = Math.min(offset + limit, total);
  return (
    total > limit &&
    h(
      "nav.pager",
      { "aria-label": `Pages of ${list}` },
      h("span.quiet", `${count(offset + 1)}–${count(end)}`, !isEstimate && ` of ${count(total)}`),
      turn("previous", "Previous", offset === 0 && "true"),
      turn("next", "Next", end === total && "true"),
    )
  );
}

export const badge = (text, tone) => h(`span.badge.${tone}`, text);

export const percentOf = (part, whole) => `${(100 * part) / (whole || 1)}%`;
