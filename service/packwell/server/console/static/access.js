// Asks for tokens, and makes the changes that need one.

import { call, get, keepToken } from "./api.js";
import { field, openDialog } from "./dialog.js";
import { h } from "./dom.js";

/** Resolves to whether a token was kept. One that the server does not know replaces nothing. */
export function askForToken(reason, { needsAdmin = false } = {}) {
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
      if (token && !kind) throw new Error("The server does not know that token.");
      if (needsAdmin && kind !== "admin") throw new Error("That token can only read and run.");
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

/** Does as `call` does, but asks for the token first, so that no upload is sent in vain. */
export async function change(...request) {
  const { access } = await get("api/v1/overview");
  const reason = "This needs the server's PACKWELL_ADMIN_TOKEN.";
  if (access.needs_admin_token && !(await askForToken(reason, { needsAdmin: true }))) {
    throw new Error(reason);
  }
  return call(...request);
}

export const ONLY_CREATE = { "If-None-Match": "*" };
