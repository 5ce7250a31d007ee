// Knows what this tab's token may do, asks for tokens, and makes the changes that need one.

import { call, get, jsonOf, keepToken, pace, send } from "./api.js";
import { field, openDialog } from "./dialog.js";
import { h } from "./dom.js";

export const ONLY_CREATE = { "If-None-Match": "*" };

/** The `access` of the last overview. */
export let access = null;

export const isKey = () => Boolean(access?.key);

export async function readOverview() {
  const overview = await get("api/v1/overview");
  access = overview.access;
  pace.intervalMs = 1000 / (access.key?.requests_per_second ?? Infinity);
  return overview;
}

/** Whether the token may change or download a name, as far as its being a key goes. */
export function owns(name) {
  const matches = (pattern) =>
    new RegExp(`^${pattern.replaceAll(".", "\\.").replaceAll("*", ".*")}$`).test(name);
  return !isKey() || (access.key.push && !access.key.bases.some(matches));
}

let isReloading = false;

/** Starts the page afresh, so that nothing stays of what an earlier token has shown. */
export function reload() {
  if (!isReloading) location.reload();
  isReloading = true;
}

export async function askForToken(reason) {
  if (await tokenDialog(reason, false)) reload();
}

/** Resolves to whether a token was kept. One that the server does not know replaces nothing. */
function tokenDialog(reason, needsAdmin) {
  return openDialog({
    title: "Access token",
    content: [
      h("p", reason),
      field("Token", { type: "password", name: "token", required: needsAdmin }),
      h("p.quiet", "It is kept in this tab only.", !needsAdmin && " An empty one forgets it."),
    ],
    button: "Save",
    async perform(fields) {
      const token = fields.token.value.trim();
      const kind = token && (await kindOf(token));
      if (token && !kind)
        throw new Error("The server does not know that token, or it has expired.");
      if (needsAdmin && kind !== "admin") throw new Error("That is not the admin's token.");
      keepToken(token);
    },
  });
}

async function kindOf(token) {
  try {
    return (await call("GET", "api/v1/overview", { token })).access.token;
  } catch (error) {
    if (error.status !== 401) throw error;
  }
}

/** Does as `send` does, but asks for the admin's token first, so that no upload is sent in vain. */
export async function sendAsOwner(...request) {
  const reason = "This needs the server's PACKWELL_ADMIN_TOKEN.";
  const lacksToken = !isKey() && (await readOverview()).access.needs_admin_token;
  if (lacksToken && !(await tokenDialog(reason, true))) throw new Error(reason);
  return send(...request);
}

export const change = async (...request) => jsonOf(await sendAsOwner(...request));
