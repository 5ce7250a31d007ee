// Draws the families. An open one is a map: across lie the bytes that it stores, and each row
// marks the part of them that one user reads.

import { action, h, percentOf } from "./dom.js";
import { merged, rowsOf } from "./families.js";
import { bytes, count, plural, some, sum } from "./format.js";

const FAMILIES = 8;
const ROWS = 24;
const COLOURS = 5;

const size = (block) => `${bytes(block.bytes)} in ${plural(block.entries, "entry", "entries")}`;

export function sharing({ families, unused, caches }, view) {
  if (!families.length && !unused.length) {
    return h(
      "p.empty",
      "No weights yet. Upload two models with layers in common to see them here.",
    );
  }
  const found = families.filter((family) => family.users.some(view.matches));
  // Those who share nothing make a poor picture, unless there is no other, or they are sought.
  const shared = found.filter((family) => family.saved || family.users.length > 1);
  const listed = view.filter || !shared.length ? found : shared;
  const alone = listed === found ? [] : found.filter((f) => !f.saved && f.users.length === 1);
  const aloneBytes = sum(alone, (family) => family.bytes);
  const shown = listed.slice(0, view.limit("families", FAMILIES));
  const scale = Math.max(...shown.map((family) => family.bytes + family.saved));
  return [
    !found.length && view.filter && h("p.empty", "Nothing with weights has such a name."),
    shown.map((family, index) => {
      const open = view.opened.get(family.id) ?? index === 0;
      return h(
        "div.family",
        summary(family, open, scale, caches.length > 1),
        open && map(family, view),
      );
    }),
    h(
      "p.footer",
      view.more("families", listed.length - shown.length, "group"),
      alone.length > 0 &&
        h("span", `Sharing nothing: ${plural(alone.length, "name")}, ${bytes(aloneBytes)}`),
      unused.length > 0 && h("span", `Unused: ${size(merged(unused))}`),
    ),
  ];
}

function summary(family, open, scale, withCache) {
  const { users, saved, bytes: stored } = family;
  const own = stored - sum(family.shared, (block) => block.bytes);
  const part = (style, length) =>
    length > 0 && h(`i.swatch${style}`, { style: { width: percentOf(length, scale) } });
  return h(
    "button.summary",
    { "data-action": "toggle", "data-subject": family.id, "aria-expanded": open },
    label(users, users[0]),
    h("span.meter", part("", stored - own), part(".own", own), part(".saved", saved)),
    h("span.quiet.cache", withCache && family.cache),
    h("span.number", `${bytes(stored)} stored`),
    h("b.number", `${bytes(saved)} saved`),
  );
}

function label(users, first) {
  const others = users.length > 1 && h("span.others", `+${count(users.length - 1)}`);
  return h("span.label", { title: some(users, 30) }, h("span.name", first), others);
}

function map(family, view) {
  const room = view.limit(family.id, ROWS);
  // Whoever has asked for more names wants them unfolded.
  const rows = rowsOf(
    family,
    room > ROWS ? Infinity : ROWS,
    (user) => view.filter && view.matches(user),
  );
  let end = 0;
  const place = (block, style, users) => {
    const left = percentOf(end, family.bytes);
    end += block.bytes;
    const width = percentOf(block.bytes, family.bytes);
    return {
      style,
      at: { left, width },
      title: `${size(block)}, ${users} ${some(block.users, 8)}`,
    };
  };
  const shared = family.shared.map((block, n) =>
    place(block, `.colour${n % COLOURS}`, "shared by"),
  );
  const own = rows.map((row) => row.own.bytes > 0 && place(row.own, ".own", "not shared:"));
  const draw = ({ style, at, title }, text) => h(`i.swatch${style}`, { style: at, title }, text);

  const shown = rows.slice(0, room);
  const ownBytes = sum(rows, (row) => row.own.bytes);
  const caption = (length, text) => length > family.bytes / 6 && `${bytes(length)} ${text}`;
  const stored = family.shared.map(({ bytes: length, users }, n) =>
    draw(shared[n], caption(length, `shared by ${count(users.length)}`)),
  );
  if (ownBytes) {
    const at = { right: 0, width: percentOf(ownBytes, family.bytes) };
    stored.push(
      draw(
        { style: ".own", at, title: `${bytes(ownBytes)}, not shared` },
        caption(ownBytes, "not shared"),
      ),
    );
  }
  return h(
    "div.map",
    h("div.row.stored", h("span.label.quiet", "Stored once"), h("span.track", stored)),
    shown.map((row, n) =>
      h(
        "div.row",
        label(row.users, action("details", row.users[0], row.users[0])),
        h(
          "span.track",
          row.shared.map((index) => draw(shared[index])),
          own[n] && draw(own[n]),
        ),
      ),
    ),
    view.more(family.id, family.users.length - shown.length, "name"),
  );
}
