// Writes a call on tensors for curl and for packwell's own client.

import { keptToken } from "../common/api.js";
import { npyOf } from "./array_files.js";
import { curl, PYTHON_TOKEN, quoted, saving, snippet, urlOf } from "./snippets.js";
import { encode } from "./tensors.js";

const LONGEST_INLINE_BODY = 2000;
const MOST_PRINTED_VALUES = 1000;

/** The answer had `valueCount` values. */
export function tensorSnippets(call, valueCount) {
  const { body, headers } = encode(call.inputs, { parameters: call.options });
  const isInline = typeof body === "string" && body.length <= LONGEST_INLINE_BODY;
  const shell = curl(
    call.path,
    ...Object.entries(headers).map((header) => `-H ${quoted(header.join(": "))}`),
    `--data-binary ${isInline ? quoted(body) : "@request.bin"}`,
    valueCount > MOST_PRINTED_VALUES && "--output answer.json",
  );
  const files = call.inputs
    .filter((input) => input.file)
    .map((input) => saving(input.file, () => npyOf(input)));
  return [
    snippet("with curl", shell, !isInline && saving("request.bin", () => body)),
    snippet("in Python", python(call), files.length > 0 && files),
  ];
}

function python({ name, version, inputs, options }) {
  const text = JSON.stringify;
  const keywords = Object.entries({ ...options, version }).filter(([, value]) => value);
  const more = keywords.map(([key, value]) => `, ${key}=${text(value)}`);
  const lines = [
    inputs.some((input) => input.python.includes("json.load")) && "import json",
    keptToken() && "import os",
    "import numpy as np",
    "import packwell as pw\n",
    `client = pw.Client(${text(urlOf("."))}${keptToken() && `, ${PYTHON_TOKEN}`})`,
    "inputs = {",
    ...inputs.map((input) => `    ${text(input.name)}: ${input.python},`),
    "}",
    `outputs = client.infer(${text(name)}, inputs${more.join("")})`,
    "print(outputs)",
  ];
  return lines.filter(Boolean).join("\n");
}
