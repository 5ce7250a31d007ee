// Keeps the page's parts up to date, and routes clicks.

import { askForToken } from "./access.js";
import { get } from "./api.js";
import { cacheActions, caches } from "./caches.js";
import { notify } from "./dialog.js";
import { byId, show } from "./dom.js";
import { Paging } from "./paging.js";
import { Poller } from "./poller.js";
import { registrations, states } from "./registrations.js";
import { Families } from "./sharing.js";
import { Tiles } from "./tiles.js";

const PATIENCE_MS = 3000;

const [search, sort] = [byId("search"), byId("sort")];
const [tiles, families] = [new Tiles(), new Families()];
const pagings = { models: new Paging(20), families: families.list, members: families.members };

const parts = [
  async () => {
    const overview = await get("api/v1/overview");
    const { refusal } = overview.access;
    document.body.classList.toggle("changeable", !refusal);
    show(byId("refusal"), refusal && `Nothing can be changed from here: ${refusal}.`);
    show(byId("build"), `${overview.version} · ${overview.target}`);
    show(byId("tiles"), tiles.of(overview));
    show(byId("caches"), caches(overview.caches));
  },
  async () => {
    const query = { search: search.value, sort: sort.value };
    const page = await pagings.models.read("api/v1/registrations", query);
    show(byId("states"), states(page.states));
    show(byId("registrations"), registrations(page, query.search));
  },
  async () => show(byId("sharing"), await families.read(search.value)),
];
const pollers = parts.map(() => new Poller());
const refresh = () => pollers.forEach((poller) => poller.wake());
let hasAskedForToken = false;

function showStatus() {
  const error = pollers.find((poller) => poller.error)?.error;
  const isSilent = pollers.some((poller) => poller.waitedMs > PATIENCE_MS);
  const needsToken = error?.status === 401;
  const fault = needsToken ? "Needs a token" : (error?.message ?? (isSilent && "No answer yet"));
  if (fault || byId("build").textContent) {
    show(byId("status"), fault || "Live");
    document.body.dataset.state = fault ? "stale" : "live";
  }
  if (needsToken && !hasAskedForToken) askForToken("This server needs a token.");
  hasAskedForToken = needsToken || (hasAskedForToken && Boolean(fault));
}

const andRefresh = (change) => (subject) => {
  change(subject);
  refresh();
};
const actions = {
  ...cacheActions,
  details: async (label) => (await import("./details.js")).describe(label),
  dismiss: (_, button) => {
    button.parentElement.remove();
    (byId("notices").querySelector("button") ?? search).focus({ preventScroll: true });
  },
  next: andRefresh((list) => pagings[list].turn(+1)),
  previous: andRefresh((list) => pagings[list].turn(-1)),
  toggle: andRefresh((label) => families.toggle(label)),
  token: () => askForToken("PACKWELL_TOKEN lets you look. Changes need PACKWELL_ADMIN_TOKEN."),
  try: async (label) => (await import("./trial.js")).tryOut(label),
  upload: async () => (await import("./upload.js")).upload(),
};

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("[data-action]:not([aria-disabled])");
  try {
    if (button) await actions[button.dataset.action](button.dataset.subject, button);
  } catch (error) {
    notify(error.message, { isError: true });
  }
});
for (const control of [search, sort]) {
  control.oninput = () => {
    for (const paging of Object.values(pagings)) paging.offset = 0;
    refresh();
  };
}
for (const name of ["changed", "visibilitychange"]) document.addEventListener(name, refresh);
setInterval(showStatus, 500);
// Each starts once the one before has drawn, so that the slowest, the families, holds up no other.
for (const [index, poller] of pollers.entries()) {
  await new Promise((resolve) => poller.run(parts[index], () => resolve(showStatus())));
}
