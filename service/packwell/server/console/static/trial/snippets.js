// What the written calls have in common. They name the token's variable, and never the token.

import { keptToken } from "../common/api.js";
import { button, h, save } from "../common/dom.js";

export const PYTHON_TOKEN = 'os.environ["PACKWELL_TOKEN"]';

export const urlOf = (path) => new URL(path, location).href;

export const quoted = (text) => `'${text.replaceAll("'", String.raw`'\''`)}'`;

export function curl(path, ...options) {
  const token = keptToken() && '-H "Authorization: Bearer $PACKWELL_TOKEN"';
  return [`curl ${quoted(urlOf(path))}`, token, ...options].filter(Boolean).join(" \\\n  ");
}

export const snippet = (title, code, extra) =>
  h(
    "details",
    h("summary", `The same call ${title}`),
    extra && h("div.choices", extra),
    h("pre", { tabindex: 0 }, code),
  );

/** A button that saves a file, whose content is made only then. */
export const saving = (name, content) =>
  button(`Save ${name}`, () => save(name, content()), ".link");
