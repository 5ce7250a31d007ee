// A list of model versions to choose from, with a search for when they are thousands.

import { get } from "./api.js";
import { field } from "./dialog.js";
import { button, h, show } from "./dom.js";
import { count, labelOf, purposeOf } from "./format.js";

const LISTED = 100;

export class Picker {
  list;
  #search;
  #note = h("span.quiet");
  #latest = null;
  #rows = new Map();

  /** It lists the rows that `query` gives and that it `accepts`. `none` is the first option. */
  constructor(label, none, query, accepts = () => true) {
    Object.assign(this, { none, query, accepts });
    const search = field("Search the list", { type: "search", maxlength: 150 });
    [this.list, this.#search] = [h("select"), search.lastChild];
    this.#search.oninput = () => this.load();
    this.#search.onkeydown = (event) => {
      if (event.key === "Enter") event.preventDefault(); // It would submit the dialog.
    };
    this.element = h("div.pair", h("label", label, this.list), search, this.#note);
  }

  /** The row that is chosen, if any. */
  get chosen() {
    return this.#rows.get(this.list.value);
  }

  /** Lists what the search finds. Until there is one, the versions of `name` come first. */
  async load(name = "") {
    const search = this.#search.value;
    const searches = name && !search ? [`${name}:`, ""] : [search];
    const read = (search) =>
      get("api/v1/registrations", { ...this.query, search, sort: "name", limit: LISTED });
    const reading = (this.#latest = Promise.all(searches.map(read)));
    try {
      const pages = await reading;
      if (reading === this.#latest) this.#draw(pages, name);
    } catch (error) {
      show(
        this.#note,
        error.message,
        " ",
        button("Try again", () => this.load(name), ".link"),
      );
    }
  }

  #draw(pages, name) {
    const found = pages.flatMap((page) => page.registrations).filter(this.accepts);
    const rows = (this.#rows = new Map(found.map((row) => [labelOf(row), row])));
    const options = [...rows].map(
      ([label, row]) => new Option(`${label} (${purposeOf(row)})`, label),
    );
    const named = found.find((row) => row.name === name && row.is_default);
    const chosen = [this.list.value, named && labelOf(named)].find((label) => rows.has(label));
    this.list.replaceChildren(new Option(this.none, ""), ...options);
    this.list.value = chosen ?? (this.#search.value && rows.size === 1 ? options[0].value : "");
    const { total } = pages.at(-1);
    show(
      this.#note,
      !rows.size && "None of them is suitable. ",
      total > LISTED &&
        `These are from the first ${LISTED} of ${count(total)}. Search for the others.`,
    );
  }
}
