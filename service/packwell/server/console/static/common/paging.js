// Keeps the position in a list that the server gives in pages.

import { get } from "./api.js";

export class Paging {
  offset = 0;

  constructor(limit) {
    this.limit = limit;
  }

  restart() {
    this.offset = 0;
  }

  turn(pages) {
    this.offset = Math.max(0, this.offset + pages * this.limit);
  }

  /** Reads the current page, or the last one if the list has become too short for it. */
  async read(path, parameters) {
    const { offset, limit } = this;
    const page = await get(path, { ...parameters, offset, limit });
    if (offset < Math.max(page.total, 1)) return { ...page, offset, limit };
    this.offset = Math.max(0, Math.ceil(page.total / limit) - 1) * limit;
    return this.read(path, parameters);
  }
}
