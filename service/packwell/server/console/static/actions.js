// Routes the clicks on buttons that have a `data-action`.

import { askForToken } from "./common/access.js";
import { oneAtATime } from "./common/dom.js";
import { dismiss, reportingErrors } from "./common/notices.js";
import { cacheActions } from "./overview/caches.js";
import { keyActions } from "./tenants/keys.js";

// Each of these resolves when its dialog closes.
const DIALOGS = {
  ...cacheActions,
  ...keyActions,
  details: async (label) => (await import("./models/details.js")).describe(label),
  token: () =>
    askForToken("Give a tenant's key, or the server's PACKWELL_TOKEN or PACKWELL_ADMIN_TOKEN."),
  try: async (label) => (await import("./trial/trial.js")).tryOut(label),
  upload: async () => (await import("./models/upload.js")).upload(),
};
const REPEATABLE = ["dismiss", "next", "previous"];

/** `pageActions` are those that open no dialog. */
export function listenForActions(pageActions) {
  const immediate = { ...pageActions, dismiss: (_, button) => dismiss(button.parentElement) };
  const open = oneAtATime((name, subject) => DIALOGS[name](subject));
  document.addEventListener("click", ignoreSecondClick, { capture: true });
  document.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-action]:not([aria-disabled])");
    if (!button) return;
    const { action, subject } = button.dataset;
    reportingErrors(() =>
      action in DIALOGS ? open(action, subject) : immediate[action](subject, button),
    );
  });
}

/** The second click of a double click may land on a button that the first has put there. */
function ignoreSecondClick(event) {
  const button = event.target.closest("button");
  if (event.detail > 1 && button && !REPEATABLE.includes(button.dataset.action)) {
    event.preventDefault();
    event.stopPropagation();
  }
}
