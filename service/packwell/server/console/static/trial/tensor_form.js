// The form that runs a model or an operator on tensors, made from its signature.

import { send } from "../common/api.js";
import { field } from "../common/dialog.js";
import { h } from "../common/dom.js";
import { duration, sum } from "../common/format.js";
import { whyOnlyTensors } from "../models/model.js";
import { readArrays } from "./array_files.js";
import { output } from "./outputs.js";
import { isPicture } from "./pictures.js";
import { TensorInput } from "./tensor_input.js";
import { tensorSnippets } from "./tensor_snippets.js";
import { canReadBytes, decode, encode } from "./tensors.js";

// What an operator of each type may be told at each run.
const OPTIONS = { deconvolution2d: "adjustment", resize_bilinear2d: "output_size" };

export class TensorForm {
  title = "Run it on tensors";
  #described;
  #outputSpecs;
  #inputs;
  #option;
  #reading = null;

  constructor(described, signature) {
    [this.#described, this.#outputSpecs] = [described, signature.outputs];
    this.#inputs = signature.inputs.map(
      (spec) =>
        new TensorInput(
          spec,
          !described.version,
          (file) => (this.#reading = this.#read(file, spec)),
        ),
    );
    const option = OPTIONS[described.type];
    const needsSize = option === "output_size" && !described.parameters.output_size;
    this.#option =
      option && field(`${option}: n, or h,w`, { name: option, value: needsSize ? "64,64" : "" });
    const reason = whyOnlyTensors(described);
    this.content = [
      reason && h("p.quiet", `It takes no texts or pictures: ${reason}.`),
      this.#inputs.map((input) => input.element),
      this.#option,
    ];
  }

  async run() {
    await this.#reading;
    const [{ name, version }, option] = [this.#described, this.#option?.lastChild];
    const call = {
      name,
      version,
      path: `v2/models/${name}/versions/${version ?? 1}/infer`,
      inputs: this.#inputs.map(tensorOf),
      options: option?.value.trim() ? { [option.name]: option.value } : undefined,
    };
    const outputs = this.#outputSpecs.map(({ name, datatype }) => ({
      name,
      parameters: { binary_data: canReadBytes(datatype) },
    }));
    const request = encode(call.inputs, { parameters: call.options, outputs });
    const started = performance.now();
    const answered = await send("POST", call.path, request).catch((error) =>
      Promise.reject(this.#withAdvice(error)),
    );
    const seconds = (performance.now() - started) / 1000;
    const [tensors, picture] = [decode(answered), call.inputs.find((input) => input.canvas)];
    return h(
      "div.result",
      h("p", `Answered in ${duration(seconds)}.`),
      tensors.map((each) => output(each, !version, picture?.canvas)),
      tensorSnippets(
        call,
        sum(tensors, (each) => each.values.length),
      ),
    );
  }

  /** A file may hold the arrays of other inputs than its `own`. */
  async #read(file, own) {
    const inputOf = ({ name }) => this.#inputs.find(({ spec }) => spec.name === name);
    try {
      if (isPicture(file)) return await inputOf(own).setPicture(file);
      const specs = this.#inputs.map((input) => input.spec);
      for (const array of await readArrays(file, own, specs))
        inputOf(array).setArray(array, file.name);
    } catch (error) {
      inputOf(own).refuse(file.name, error.message);
    }
  }

  /** A file does not say which of its open sizes a model was trained on. */
  #withAdvice(error) {
    const guessed = this.#inputs.filter((input) => input.hasGuessedSizes);
    if (![400, 422].includes(error.status) || !guessed.length) return error;
    const shapes = guessed.map((input) => `${input.spec.name} ${input.signature}`).join(", ");
    return new Error(
      `${error.message}\n\nThe model's file leaves open the sizes with a question mark, ` +
        `in ${shapes}. ` +
        "Under Shape, change them to those that it was trained on. " +
        "A picture's sides must often be multiples of 32.",
    );
  }
}

function tensorOf(input, number) {
  try {
    return input.tensor(number);
  } catch (error) {
    throw new Error(`${input.spec.name}: ${error.message}`);
  }
}
