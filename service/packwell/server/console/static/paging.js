// The place in a list that the server pages.

import { get } from "./api.js";

export class Paging {
  offset = 0;

  constructor(limit) {
    this.limit = limit;
  }

  turn(pages) {
    this.offset = Math.max(0, this.offset + pages * this.limit);
  }

  /** The page, with its `offset` and `limit`. If the list has become too short, its last. */
  async read(path, parameters) {
    const { offset, limit } = this;
    const page = await get(path, { ...parameters, offset, limit });
    if (offset < Math.max(page.total, 1)) return { ...page, offset, limit };
    this.offset = Math.max(0, Math.ceil(page.total / limit) - 1) * limit;
    return this.read(path, parameters);
  }
}
