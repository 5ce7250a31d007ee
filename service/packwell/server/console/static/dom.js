// Builds and updates elements. Strings only ever become text nodes or attribute values.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("td.number", {title}, ...children)`. The attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const { style, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(style ?? {})) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of present(children)) element.append(child);
  return element;
}

/** Give `parent` these children, keeping the nodes that are the same: focus and selection stay. */
export function show(parent, ...children) {
  const wanted = present(children).map((child) =>
    child instanceof Node ? child : new Text(child),
  );
  const existing = [...parent.childNodes];
  for (const surplus of existing.slice(wanted.length)) surplus.remove();
  wanted.forEach((child, index) => {
    const old = existing[index];
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) show(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
}

/** A button for one of the actions in main.js. */
export const action = (name, subject, label, style = ".link") =>
  h(`button${style}`, { "data-action": name, "data-subject": subject }, label);

/** A heading that ends in "#" is that of a column of numbers. */
export function table(headings, rows) {
  const style = (column) => (headings[column].endsWith("#") ? ".number" : "");
  const head = headings.map((text, column) => h(`th${style(column)}`, text.replace("#", "")));
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((cell, column) => h(`td${style(column)}`, cell)),
    ),
  );
  return h("table", h("thead", h("tr", head)), h("tbody", body));
}

export const badge = (text, tone) => h(`span.badge.${tone}`, text);

export const percentOf = (part, whole) => `${(100 * part) / (whole || 1)}%`;
