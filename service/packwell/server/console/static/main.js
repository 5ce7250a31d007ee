// Polls the server, draws the page, and routes clicks.

import { askForToken, getText, hasToken } from "./api.js";
import { caches } from "./caches.js";
import { EMPTY, readCatalogue } from "./catalogue.js";
import { finalize, upload } from "./changes.js";
import { action, byId, show } from "./dom.js";
import { plural } from "./format.js";
import { Metrics } from "./metrics.js";
import { describe, served } from "./served.js";
import { sharing } from "./sharing.js";
import { HISTORY, tiles } from "./tiles.js";

const PERIOD_MS = 2000;
// A large or busy server is polled less often, so that watching takes about a tenth of its time.
const REST_FACTOR = 9;
const LONGEST_PAUSE_MS = 15_000;
const GROWTH = 4;

let metrics;
let catalogue = EMPTY;
let history = [];
let wake = () => {};
let declinedToken = false;

/** What the user has chosen to see. */
const view = {
  filter: "",
  opened: new Map(),
  growth: new Map(),
  matches: (name) => name.toLowerCase().includes(view.filter),
  limit: (list, initial) => initial * (view.growth.get(list) ?? 1),
  more: (list, hidden, noun) =>
    hidden > 0 && action("more", list, `${plural(hidden, `more ${noun}`)}…`),
};

function draw() {
  if (!metrics) return;
  const [build] = metrics.all("build_info");
  show(byId("build"), `${build.version} · ${build.target}`);
  show(byId("tiles"), tiles(metrics, history));
  show(byId("sharing"), sharing(catalogue, view));
  show(byId("caches"), caches(catalogue.caches));
  show(byId("served"), served(catalogue, metrics, view));
}

async function read() {
  const latest = new Metrics(await getText("metrics"));
  if (latest.structure !== metrics?.structure) catalogue = await readCatalogue();
  // Counts fall when the server restarts, or a name is deleted.
  if (latest.latency.count < metrics?.latency.count) history = [];
  history = [...history.slice(-HISTORY), { time: latest.time, latency: latest.latency }];
  metrics = latest;
}

function report(text, state) {
  show(byId("status"), text);
  document.body.dataset.state = state;
}

/** Resolves to the time to wait before the next. */
async function refresh() {
  const started = performance.now();
  try {
    await read();
  } catch (error) {
    report(error.needsToken ? "Needs a token" : error.message, "stale");
    if (!error.needsToken || declinedToken) return PERIOD_MS;
    const reason = hasToken()
      ? "The server does not know that token."
      : "This server needs a token.";
    declinedToken = !(await askForToken(reason));
    return 0;
  }
  report("Live", "live");
  draw();
  const rest = REST_FACTOR * (performance.now() - started);
  return Math.min(Math.max(rest, PERIOD_MS), LONGEST_PAUSE_MS);
}

const actions = {
  close: (_, button) => button.closest("dialog").close(),
  details: (user) => describe(user, catalogue),
  finalize: (name) => finalize(catalogue.caches.find((cache) => cache.name === name)),
  more: (list) => view.growth.set(list, view.limit(list, GROWTH)),
  toggle: (id, button) => view.opened.set(id, button.ariaExpanded !== "true"),
  upload: () => upload(() => catalogue),
  token: async () => {
    await askForToken("PACKWELL_TOKEN lets you look. Changes need PACKWELL_ADMIN_TOKEN.");
    declinedToken = false;
    wake();
  },
};

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-action]");
  if (!button) return;
  actions[button.dataset.action](button.dataset.subject, button);
  draw();
});
byId("filter").addEventListener("input", ({ target }) => {
  view.filter = target.value.trim().toLowerCase();
  draw();
});
for (const name of ["changed", "visibilitychange"]) document.addEventListener(name, () => wake());

for (;;) {
  // Made first, so that a change during the refresh is not slept through.
  const woken = new Promise((resolve) => (wake = resolve));
  const pause = document.hidden ? PERIOD_MS : await refresh();
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause))]);
}
