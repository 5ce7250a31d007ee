// What the server holds. It is read again only when the metrics show that it has changed.

import { entriesOf, get, search } from "./api.js";
import { familiesOf } from "./families.js";
import { naturally } from "./format.js";

export const EMPTY = { caches: [], served: [], families: [], unused: [] };

export async function readCatalogue() {
  const paths = ["caches", "models", "operators"].map((kind) => get(`api/v1/${kind}`));
  const [{ caches }, { models }, { operators }] = await Promise.all(paths);
  const served = [...models, ...operators].sort((a, b) => naturally(a.name, b.name));

  const unready = served.every((each) => each.ready) ? [] : await search("v2/repository/index");
  const reasons = new Map(unready.map(({ name, reason }) => [name, reason]));
  for (const each of served) {
    each.reason = reasons.get(each.name);
    each.failed = !each.ready && each.reason !== "unloaded";
  }

  const groupings = [];
  for (const { name } of caches) groupings.push(familiesOf(name, await entriesOf(name)));
  const families = groupings
    .flatMap((grouping) => grouping.families)
    .sort((a, b) => b.saved - a.saved || b.bytes - a.bytes || naturally(a.id, b.id));
  return { caches, served, families, unused: groupings.flatMap((grouping) => grouping.unused) };
}
