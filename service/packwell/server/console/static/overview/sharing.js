// Draws the families. The open one is a map: across lie the blocks that its members share, and
// each row marks those that one member reads, and then what it adds.

import { action, h, pager, percentOf } from "../common/dom.js";
import { bytes, count, entries, labelOf, sum } from "../common/format.js";
import { Paging } from "../common/paging.js";

const COLOURS = 5;

export class Families {
  list = new Paging(6);
  members = new Paging(8);
  #open = null;
  #wanted = null; // The label of a base, or "" for none. Until the user chooses, the first is open.

  toggle(label) {
    this.#wanted = label === this.#open ? "" : label;
    this.members.restart();
  }

  async read(search) {
    const page = await this.list.read("api/v1/families", { search });
    const bases = page.families.map((family) => family.base);
    const open =
      bases.find((base) => labelOf(base) === this.#wanted) ?? (this.#wanted !== "" && bases[0]);
    this.#open = open && labelOf(open);
    if (!page.total) {
      const advice = "Upload two models with layers in common to see them here.";
      return h("p.empty", search ? "Nothing with such a name shares weights." : advice);
    }
    const detail = open && (await this.#detail(open, search));
    const scale = Math.max(...page.families.map((each) => stored(each) + each.bytes_saved));
    const draw = (family) => {
      const isOpen = family.base === open;
      return h("div.family", summary(family, isOpen, scale), isOpen && detail && map(detail));
    };
    return [page.families.map(draw), pager("families", page)];
  }

  async #detail({ name, version }, search) {
    try {
      return await this.members.read(`api/v1/families/${name}`, { version, search });
    } catch (error) {
      if (error.status !== 404) throw error; // Or it was deleted meanwhile.
    }
  }
}

const stored = (family) => family.shared_bytes + family.own_bytes;

function summary(family, isOpen, scale) {
  const label = labelOf(family.base);
  const part = (style, length) =>
    length > 0 && h(`i.swatch${style}`, { style: { width: percentOf(length, scale) } });
  const parts = { "": family.shared_bytes, ".own": family.own_bytes, ".saved": family.bytes_saved };
  const content = [
    h("span.label", h("b.name", label), h("span.others", `+${count(family.size - 1)}`)),
    h(
      "span.meter",
      Object.entries(parts).map((each) => part(...each)),
    ),
    h("span.quiet.cache", family.cache !== "default" && family.cache),
    h("span.number", `${bytes(stored(family))} stored`),
    h("b.number", `${bytes(family.bytes_saved)} saved`),
  ];
  return action("toggle", label, content, ".summary", { "aria-expanded": String(isOpen) });
}

function map(family) {
  const { blocks, members } = family;
  const width = family.shared_bytes + Math.max(0, ...members.map((each) => each.own_bytes));
  const swatch = (style, start, length, title, text) => {
    const place = { left: percentOf(start, width), width: percentOf(length, width) };
    return h(`i.swatch${style}`, { style: place, title }, length > width / 4 && text);
  };
  const shared = (index, isCaptioned) => {
    const block = blocks[index];
    const start = sum(blocks.slice(0, index), (each) => each.bytes);
    const text = `${bytes(block.bytes)} shared by ${count(block.users)}`;
    const title = `${text}, in ${entries(block.entries)}`;
    return swatch(`.colour${index % COLOURS}`, start, block.bytes, title, isCaptioned && text);
  };
  const row = (member) => {
    const [label, own] = [labelOf(member), member.own_bytes];
    const track = [
      member.blocks.map((index) => shared(index)),
      own > 0 && swatch(".own", family.shared_bytes, own, "Its own"),
    ];
    const name = action("details", label, label, ".link.name");
    return h("div.row", name, h("span.track", track), h("span.number", `adds ${bytes(own)}`));
  };
  const once = blocks.map((_, index) => shared(index, true));
  return h(
    "div.map",
    h("div.row.stored", h("span.quiet", "Stored once"), h("span.track", once)),
    members.map(row),
    pager("members", family),
  );
}
