// Reduces a cache's entries to what can be drawn.
//
// A block is all the entries that have exactly the same users. A family is all the users that
// blocks connect. So twenty fine-tunes are one family: one shared block, and a head for each.

import { naturally, sum } from "./format.js";

function blocksOf(entries) {
  const groups = Map.groupBy(entries, (entry) => entry.users.toSorted().join(" "));
  return [...groups.values()].map((group) => ({
    users: group[0].users.toSorted(naturally),
    entries: group.length,
    bytes: sum(group, (entry) => entry.bytes),
    saved: sum(group, (entry) => entry.bytes * Math.max(entry.references - 1, 0)),
  }));
}

export const merged = (blocks) => ({
  users: blocks.flatMap((block) => block.users),
  entries: sum(blocks, (block) => block.entries),
  bytes: sum(blocks, (block) => block.bytes),
});

/** Gives the families, and the block that nothing uses, if there is one. */
export function familiesOf(cache, entries) {
  const blocks = blocksOf(entries);
  const blocksByUser = new Map();
  for (const block of blocks) {
    for (const user of block.users) {
      if (!blocksByUser.has(user)) blocksByUser.set(user, []);
      blocksByUser.get(user).push(block);
    }
  }
  const families = [];
  const unplaced = new Set(blocksByUser.keys());
  for (const first of unplaced) {
    const [users, joined] = [new Set([first]), new Set()];
    for (const user of users) {
      unplaced.delete(user);
      for (const block of blocksByUser.get(user)) {
        if (!joined.has(block)) block.users.forEach((other) => users.add(other));
        joined.add(block);
      }
    }
    families.push(family(cache, [...users].sort(naturally), [...joined], blocksByUser));
  }
  return { families, unused: blocks.filter((block) => !block.users.length) };
}

function family(cache, users, blocks, blocksByUser) {
  const shared = blocks
    .filter((block) => block.users.length > 1)
    .sort((a, b) => b.users.length - a.users.length || naturally(a.users[0], b.users[0]));
  const places = new Map(shared.map((block, index) => [block, index]));
  const members = users.map((user) => {
    const held = blocksByUser.get(user);
    const indices = held.filter((block) => places.has(block)).map((block) => places.get(block));
    return { user, shared: indices.sort(), own: held.filter((block) => !places.has(block)) };
  });
  return {
    id: `${cache}/${users[0]}`,
    cache,
    users,
    shared,
    // Users who hold the same shared blocks, and so differ only in what is their own.
    kin: [...Map.groupBy(members, (member) => String(member.shared)).values()],
    bytes: sum(blocks, (block) => block.bytes),
    saved: sum(blocks, (block) => block.saved),
  };
}

/** One row for each user while they fit in `room`. Past that, the largest kin fold into one. */
export function rowsOf(family, room, isSought) {
  const folded = new Set();
  let rows = family.users.length;
  for (const kin of family.kin.toSorted((a, b) => b.length - a.length)) {
    if (rows <= room) break;
    folded.add(kin);
    rows -= kin.length - 1;
  }
  const sought = family.kin.flat().filter((member) => isSought(member.user));
  const apart = new Set(sought.length <= room ? sought : []);
  const groups = family.kin.flatMap((kin) => {
    const rest = kin.filter((member) => !apart.has(member));
    return folded.has(kin) && rest.length ? [rest] : rest.map((member) => [member]);
  });
  return [...[...apart].map((member) => [member]), ...groups].map((members) => {
    const users = members.map((member) => member.user);
    return { users, shared: members[0].shared, own: merged(members.flatMap((each) => each.own)) };
  });
}
