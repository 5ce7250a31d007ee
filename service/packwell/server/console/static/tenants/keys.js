// The table of tenants' keys, and the dialogs that create, change and revoke one.

import { access, change, isKey, ONLY_CREATE } from "../common/access.js";
import { get } from "../common/api.js";
import { checkBox, confirm, field, NAME, openDialog } from "../common/dialog.js";
import { action, badge, button, h, pager, show, table } from "../common/dom.js";
import { bytes, some } from "../common/format.js";
import { limitField, limitOf } from "../common/limits.js";

const PAGE_KEYS = 20;
const HEADINGS = ["Name", "Models", "Bases", "May push", "Rate#", "Size limit#", "Expires", "#"];

export class Keys {
  /** The `after` of each page up to the current one, and of the one that follows. */
  #starts = [""];
  #next = null;

  restart() {
    [this.#starts, this.#next] = [[""], null];
  }

  turn(pages) {
    if (pages > 0 && this.#next) this.#starts.push(this.#next);
    if (pages < 0 && this.#starts.length > 1) this.#starts.pop();
    this.#next = null;
  }

  async read(search) {
    if (access.token !== "admin") return h("p.empty", whoManagesKeys());
    const after = this.#starts.at(-1);
    const { keys, next } = await get("api/v1/keys", { search, after, limit: PAGE_KEYS });
    if (!keys.length && after) this.turn(-1);
    if (after !== this.#starts.at(-1)) return this.read(search);
    this.#next = next;
    if (!keys.length) {
      return h(
        "p.empty",
        search
          ? "No key has such a name."
          : "Give each customer a key, which sees only its own models.",
      );
    }
    const offset = PAGE_KEYS * (this.#starts.length - 1);
    const total = offset + keys.length + (next ? 1 : 0);
    return [
      table(HEADINGS, keys.map(row)),
      pager("keys", { offset, limit: PAGE_KEYS, total, isEstimate: Boolean(next) }),
    ];
  }
}

function whoManagesKeys() {
  if (isKey()) return "Only the server's admin manages keys.";
  if (!access.needs_admin_token)
    return "Keys need an admin token: set PACKWELL_ADMIN_TOKEN on the server.";
  return [
    "Keys need the server's PACKWELL_ADMIN_TOKEN. ",
    action("token", "", "Enter it…", ".link"),
  ];
}

const patterns = (list) => some(list, 4) || "none";
const timeOf = (moment) => `${moment.slice(0, 16).replace("T", " ")} UTC`;

function row({ name, models, bases, push, requests_per_second, max_bytes, expires }) {
  const link = (kind, label) =>
    action(kind, name, label, ".link.change", { "aria-label": `${label} ${name}` });
  return [
    h("b", name),
    patterns(models),
    patterns(bases),
    push ? "yes" : "no",
    requests_per_second ? `${requests_per_second}/s` : "none",
    max_bytes === null ? "none" : bytes(max_bytes),
    expires
      ? new Date(expires) <= Date.now()
        ? badge("expired", "bad")
        : timeOf(expires)
      : "never",
    [link("editKey", "Edit"), link("revokeKey", "Revoke")],
  ];
}

/** Tells a tenant what its own key allows. */
export function ownRights({ name, models, bases, requests_per_second, max_bytes, expires }) {
  const rights = [
    `the models ${patterns(models)}`,
    bases.length > 0 && `the bases ${patterns(bases)}`,
    requests_per_second &&
      `${requests_per_second} request${requests_per_second === 1 ? "" : "s"} a second`,
    max_bytes !== null && `a size limit of ${bytes(max_bytes)}`,
  ];
  const end = expires ? ` It expires at ${timeOf(expires)}.` : "";
  return [
    "You are using the key ",
    h("b", name),
    `, which has ${rights.filter(Boolean).join("; ")}.${end}`,
  ];
}

const pathOf = (name) => `api/v1/keys/${name}`;

function rightsFields({
  models = [],
  bases = [],
  push = false,
  requests_per_second,
  max_bytes,
  expires,
}) {
  const rate = {
    name: "rate",
    type: "number",
    min: 1e-6,
    max: 1e9,
    step: "any",
    value: requests_per_second ?? "",
  };
  const expiry = {
    name: "expires",
    type: "datetime-local",
    step: 1,
    max: "9999-12-31T23:59:59",
    value: expires?.slice(0, 19) ?? "",
  };
  return [
    field("Models, with commas, where * is any text", {
      name: "models",
      value: models.join(", "),
      placeholder: "acme.*",
    }),
    field("Bases, which it may only call and build on", { name: "bases", value: bases.join(", ") }),
    checkBox("push", push, "It may upload, promote, download and delete its own models"),
    h(
      "div.pair",
      field("Requests a second (empty for any)", rate),
      limitField("Size limit", max_bytes),
    ),
    field("Expires, in UTC (empty for never)", expiry),
  ];
}

function rightsIn({ models, bases, push, rate, limit, expires }) {
  const names = (input) => input.value.split(/[\s,]+/).filter(Boolean);
  if (!names(models).length && !names(bases).length)
    throw new Error("Give it some models, or some bases.");
  const wrong = [...names(models), ...names(bases)].find(
    (name) => !/^[\w*-][\w*.-]{0,127}$/.test(name),
  );
  if (wrong)
    throw new Error(
      `${wrong} is no name. Use letters, digits, '.', '_', '-' and '*', with no version.`,
    );
  return JSON.stringify({
    models: names(models),
    bases: names(bases),
    push: push.checked,
    requests_per_second: rate.value ? Number(rate.value) : null,
    max_bytes: limitOf(limit),
    expires: expires.value || null,
  });
}

const create = () =>
  openDialog({
    title: "New key",
    content: [
      field("Name", { name: "key", ...NAME }),
      rightsFields({}),
      h("p.quiet", "Once a server has had a key, every client needs a token, Prometheus included."),
    ],
    button: "Create",
    async perform(fields) {
      const request = { body: rightsIn(fields), headers: ONLY_CREATE };
      showToken(await change("PUT", pathOf(fields.key.value.trim()), request));
    },
  });

function showToken({ name, token }) {
  const copy = (element) =>
    navigator.clipboard.writeText(token).then(() => show(element, "Copied"));
  openDialog({
    title: `The token of ${name}`,
    content: [
      h("p", "Copy it now. The server keeps only its hash, so it cannot be shown again."),
      field("Token", { name: "token", value: token, readonly: true }),
      // A page without TLS has no clipboard, and the selected field serves then.
      navigator.clipboard && h("div.choices", button("Copy", copy)),
    ],
    setUp: ({ token }) => (token.onfocus = () => token.select()),
  });
}

async function readKey(name) {
  const revoked = (error) =>
    error.status === 404 ? new Error(`The key ${name} has been revoked.`) : error;
  return get(pathOf(name)).catch((error) => Promise.reject(revoked(error)));
}

async function edit(name) {
  const key = await readKey(name);
  return openDialog({
    title: `Edit ${name}`,
    content: [rightsFields(key), h("p.quiet", "Its token stays the same.")],
    button: "Save",
    async perform(fields) {
      if (JSON.stringify(await readKey(name)) !== JSON.stringify(key)) {
        throw new Error("The key has been changed meanwhile, so nothing was done. Open it again.");
      }
      await change("PUT", pathOf(name), { body: rightsIn(fields), headers: { "If-Match": "*" } });
      return `Changed the key ${name}.`;
    },
  });
}

function revoke(name) {
  const describe = async () =>
    `The token of ${name}, which has the models ${patterns((await readKey(name)).models)}, ` +
    `stops working at once. ` +
    "Its models and its usage stay. This cannot be undone.";
  return confirm(`Revoke ${name}`, describe, "Revoke", async () => {
    await change("DELETE", pathOf(name));
    return `Revoked the key ${name}.`;
  });
}

export const keyActions = { createKey: create, editKey: edit, revokeKey: revoke };
