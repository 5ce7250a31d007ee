// Shows that a dialog's work is under way. A transfer also shows how far it is, and can be stopped.

import { button, h, show } from "./dom.js";
import { bytes } from "./format.js";

export class Activity {
  #bar = h("progress", { "aria-label": "Progress" });
  #text = h("span.quiet");
  #abort = () => {};
  #stop = button("Stop", () => this.#abort());
  element = h("span.activity", { hidden: true }, this.#bar, this.#text, this.#stop);

  get isUnderWay() {
    return !this.element.hidden;
  }

  start() {
    this.element.hidden = false;
    this.#wait("");
  }

  end() {
    this.element.hidden = true;
    window.onbeforeunload = null;
  }

  /** Follows the events of a request, or of its upload. */
  follow(transfer, abort) {
    [this.#abort, this.#stop.hidden] = [abort, false];
    window.onbeforeunload = (event) => event.preventDefault();
    transfer.addEventListener("progress", ({ loaded, total }) => {
      if (total) this.#bar.value = loaded / total;
      show(this.#text, bytes(loaded), total > 0 && ` of ${bytes(total)}`);
    });
    // Once all is sent, the server goes on whatever becomes of the request.
    transfer.addEventListener("load", () => this.#wait("Sent. The server is packing the weights."));
  }

  #wait(text) {
    this.#bar.removeAttribute("value");
    this.#stop.hidden = true;
    show(this.#text, text);
  }
}
