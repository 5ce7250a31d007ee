// Writes a task's call for curl and for the openai client. Its pictures are read from their files.

import { keptToken } from "../common/api.js";
import { dataUrlStart } from "./pictures.js";
import { curl, PYTHON_TOKEN, quoted, snippet, urlOf } from "./snippets.js";

export const taskSnippets = (route, body) => [
  snippet("with curl", shell(route, body)),
  snippet("with the openai client", python(route, body)),
];

/** JSON, which is Python too, in which each file is written as `code` gives it. */
function written(value, code) {
  if (value instanceof File) return code(value);
  if (Array.isArray(value)) return `[${value.map((each) => written(each, code)).join(", ")}]`;
  if (typeof value === "string") return JSON.stringify(value);
  const members = Object.entries(value).map(([key, each]) => `"${key}": ${written(each, code)}`);
  return `{${members.join(", ")}}`;
}

function shell(route, body) {
  const encoders = [];
  const json = written(body, (file) => {
    encoders.push(`"$(base64 < ${quoted(file.name)} | tr -d '\\n')"`);
    return `"${dataUrlStart(file)}%s"`;
  });
  if (!encoders.length) return curl(`v1/${route}`, `--data-binary ${quoted(json)}`);
  return (
    `printf ${quoted(json)} ${encoders.join(" ")} ` +
    `|\n${curl(`v1/${route}`, "--data-binary @-")}`
  );
}

function python(route, body) {
  let hasPictures = false;
  const code = (value) =>
    written(value, (file) => {
      hasPictures = true;
      return (
        `"${dataUrlStart(file)}" + ` +
        `b64encode(Path(${JSON.stringify(file.name)}).read_bytes()).decode()`
      );
    });
  const call =
    route === "embeddings"
      ? `client.embeddings.create(model=${code(body.model)}, input=${code(body.input)})`
      : `client.post("/${route}", cast_to=object, body=${code(body)})`;
  const lines = [
    keptToken() && "import os",
    hasPictures && "from base64 import b64encode\nfrom pathlib import Path",
    "from openai import OpenAI\n",
    `client = OpenAI(base_url=${JSON.stringify(urlOf("v1"))}, ` +
      `api_key=${keptToken() ? PYTHON_TOKEN : '"unused"'})`,
    `answer = ${call}`,
    "print(answer)",
  ];
  return lines.filter(Boolean).join("\n");
}
