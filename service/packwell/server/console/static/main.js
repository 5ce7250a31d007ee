// Keeps the parts of the open view up to date, and says whether the server answers.

import { listenForActions } from "./actions.js";
import { access, askForToken, isKey, readOverview, reload } from "./common/access.js";
import { keptToken, pace } from "./common/api.js";
import { byId, redraw, show } from "./common/dom.js";
import { Paging } from "./common/paging.js";
import { Poller } from "./common/poller.js";
import { caches } from "./overview/caches.js";
import { registrations, states } from "./overview/registrations.js";
import { remote } from "./overview/remote.js";
import { Families } from "./overview/sharing.js";
import { Tiles } from "./overview/tiles.js";
import { Keys, ownRights } from "./tenants/keys.js";
import { Usage } from "./tenants/usage.js";

const PATIENCE_MS = 3000;
const PERIOD_MS = 2000;
const SLOW_PERIOD_MS = 15_000; // for usage, and for a key, whose readings count towards its rate

const [search, sort, findKey, filters] = ["search", "sort", "findKey", "filters"].map(byId);
const [tiles, families, models] = [new Tiles(), new Families(), new Paging(20)];
const [keys, usage] = [new Keys(), new Usage(filters)];
const lists = { models, families: families.list, members: families.members, keys };

async function drawOverview() {
  const overview = await readOverview();
  const { refusal, key, token } = overview.access;
  document.body.classList.toggle("changeable", !refusal);
  document.body.dataset.token = token;
  show(byId("refusal"), refusal && `Nothing can be changed from here: ${refusal}.`);
  show(byId("build"), [overview.version, overview.target].filter(Boolean).join(" · "));
  search.placeholder = key ? "Find a name" : search.ariaLabel;
  if (key) return show(byId("rights"), ownRights(key));
  show(byId("remote"), overview.remote && remote(overview.remote));
  await redraw("tiles", tiles.of(overview));
  await redraw("caches", caches(overview));
}

async function readModels() {
  const page = await models.read("api/v1/registrations", {
    search: search.value,
    sort: sort.value,
  });
  show(byId("states"), states(page.states));
  return registrations(page, search.value);
}

/** Polls for a part of the page, as long as that can be seen. */
const part = (id, read, periodMs = PERIOD_MS) =>
  new Poller(
    async () => access && byId(id).checkVisibility() && redraw(id, await read()),
    () => (isKey() ? SLOW_PERIOD_MS : periodMs),
  );
const pollers = {
  overview: new Poller(drawOverview, () => (isKey() ? SLOW_PERIOD_MS : PERIOD_MS)),
  models: part("registrations", readModels),
  usage: part("usage", () => usage.read(), SLOW_PERIOD_MS),
  keys: part("keys", () => keys.read(findKey.value)),
  families: part("sharing", () => families.read(search.value)),
};
const refresh = () => Object.values(pollers).forEach((poller) => poller.wake());
let hasAskedForToken = false;

function showStatus() {
  const error = Object.values(pollers).find((poller) => poller.error)?.error;
  const patienceMs = PATIENCE_MS + 4 * pace.intervalMs; // A reading may wait for its turn.
  const isSilent = Object.values(pollers).some((poller) => poller.waitedMs > patienceMs);
  const needsToken = error?.status === 401;
  const fault = needsToken
    ? "This needs a token."
    : (error?.message ?? (isSilent && "No answer yet."));
  if (fault || access) {
    show(byId("status"), fault ? "Not live" : "Live");
    show(byId("outage"), fault, fault && access && " The figures below are old.");
    document.body.dataset.state = fault ? "stale" : "live";
  }
  if (!needsToken || hasAskedForToken) return;
  hasAskedForToken = true;
  const reason = keptToken()
    ? `The token no longer works: ${error.message}.`
    : "This server needs a token.";
  if (access) reload();
  else askForToken(reason);
}

function showView() {
  const links = [...document.querySelectorAll("nav a[href^='#']")];
  const chosen = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) link.ariaCurrent = link === chosen ? "page" : null;
  for (const view of document.querySelectorAll("[data-view]")) {
    view.hidden = `#/${view.dataset.view}` !== chosen.hash;
  }
  refresh();
}

function startAgain(...changed) {
  for (const list of changed) list.restart();
  refresh();
}

function turn(list, pages, button) {
  lists[list].turn(pages);
  // The new page starts at the top of the list, which on a phone is far above its pager.
  const start = button.closest(".map, [tabindex]");
  if (start.getBoundingClientRect().top < 0) {
    start.closest("[tabindex]").focus({ preventScroll: true });
    start.scrollIntoView();
  }
  refresh();
}

listenForActions({
  find(text) {
    search.value = text;
    search.focus();
    search.oninput();
  },
  next: (list, button) => turn(list, +1, button),
  previous: (list, button) => turn(list, -1, button),
  saveUsage: () => usage.save(),
  toggle(label) {
    families.toggle(label);
    refresh();
  },
});
search.oninput = () => startAgain(models, families.list, families.members);
sort.oninput = () => startAgain(models);
findKey.oninput = () => startAgain(keys);
filters.oninput = () => pollers.usage.wake();
window.onhashchange = showView;
for (const name of ["changed", "visibilitychange"]) document.addEventListener(name, refresh);
setInterval(showStatus, 500);
showView();
// Each starts once the one before has drawn, so that the slowest, the families, holds up no other.
for (const poller of Object.values(pollers)) {
  await new Promise((resolve) => poller.run(() => resolve(showStatus())));
}
