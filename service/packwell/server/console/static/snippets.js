// A trial's call, written for curl and for Python. They name the token's variable, not the token.

import { keptToken } from "./api.js";
import { h } from "./dom.js";
import { encode } from "./tensors.js";

const LONGEST_INLINE_BODY = 2000;
const quoted = (text) => `'${text.replaceAll("'", String.raw`'\''`)}'`;

export function snippets(call) {
  const { body, headers } = encode(call.inputs, { parameters: call.options });
  const isInline = typeof body === "string" && body.length <= LONGEST_INLINE_BODY;
  const curl = [
    `curl ${quoted(new URL(call.path, location).href)}`,
    keptToken() && '-H "Authorization: Bearer $PACKWELL_TOKEN"',
    ...Object.entries(headers).map((header) => `-H ${quoted(header.join(": "))}`),
    `--data-binary ${isInline ? quoted(body) : "@request.bin"}`,
  ];
  return [
    snippet("curl", curl.filter(Boolean).join(" \\\n  "), !isInline && saving(body)),
    snippet("Python", python(call)),
  ];
}

const snippet = (title, code, extra) =>
  h("details", h("summary", `The same call in ${title}`), extra, h("pre", { tabindex: 0 }, code));

function saving(body) {
  const button = h("button.link", { type: "button" }, "Save request.bin");
  button.onclick = () => {
    const href = URL.createObjectURL(new Blob([body]));
    h("a", { href, download: "request.bin" }).click();
    URL.revokeObjectURL(href);
  };
  return button;
}

function python({ name, version, inputs, options }) {
  const text = JSON.stringify;
  const token = keptToken() ? ', os.environ["PACKWELL_TOKEN"]' : "";
  const keywords = Object.entries({ ...options, version }).filter(([, value]) => value);
  const more = keywords.map(([key, value]) => `, ${key}=${key === "version" ? value : text(value)}`);
  const lines = [
    inputs.some((input) => input.python.includes("json.load")) && "import json",
    token && "import os",
    "import numpy as np",
    "import packwell as pw\n",
    `client = pw.Client(${text(new URL(".", location).href)}${token})`,
    "inputs = {",
    ...inputs.map((input) => `    ${text(input.name)}: ${input.python},`),
    "}",
    `outputs = client.infer(${text(name)}, inputs${more.join("")})`,
  ];
  return lines.filter(Boolean).join("\n");
}
