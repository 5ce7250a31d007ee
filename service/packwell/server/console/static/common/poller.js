// Reads one part of the page again and again.

// A large or busy server is polled less often, so that watching takes little of its time.
const REST_FACTOR = 15;
const LONGEST_PAUSE_MS = 15_000;

export class Poller {
  /** The error of the last reading, if that failed. */
  error = null;
  #started = null;
  #wake = () => {};

  /** `refresh` reads and draws the part, and `periodMs` gives the shortest pause between two. */
  constructor(refresh, periodMs) {
    Object.assign(this, { refresh, periodMs });
  }

  /** `onSettled` follows each try. */
  async run(onSettled) {
    let took = 0;
    for (;;) {
      const woken = new Promise((resolve) => (this.#wake = resolve));
      const started = (this.#started = performance.now());
      try {
        if (!document.hidden) await this.refresh();
        this.error = null;
      } catch (error) {
        this.error = error;
      }
      this.#started = null;
      onSettled();
      // One slow reading, such as the first, does not count.
      const before = took;
      took = this.error ? 0 : performance.now() - started;
      const rest = REST_FACTOR * Math.min(before, took);
      const pause = Math.min(Math.max(rest, this.periodMs()), LONGEST_PAUSE_MS);
      await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pause))]);
    }
  }

  /** Read again at once, or as soon as the reading under way ends. */
  wake() {
    this.#wake();
  }

  get waitedMs() {
    return this.#started === null ? 0 : performance.now() - this.#started;
  }
}
