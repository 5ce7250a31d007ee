// The dialogs that change the server: finalization and upload.

import { change } from "./api.js";
import { byId, h, show } from "./dom.js";
import { bytes, count, plural } from "./format.js";

/** Open the dialog afresh. Submitting it runs `perform`, whose message or error it shows. */
function open(id, perform) {
  const form = byId(id).querySelector("form");
  const output = form.querySelector("output");
  // A request from an earlier opening is still under way: go on showing that.
  if (form.elements.send.disabled) return byId(id).showModal();
  form.reset();
  form.onsubmit = async (event) => {
    event.preventDefault();
    form.elements.send.disabled = true;
    show(output);
    show(output, await perform(form.elements).catch((error) => h("span.alarm", error.message)));
    form.elements.send.disabled = false;
    document.dispatchEvent(new Event("changed"));
  };
  byId(id).showModal();
  return form.elements;
}

export function finalize(cache) {
  const fields = open("finalize", async ({ kind }) => {
    await change(
      "POST",
      `api/v1/caches/${cache.name}/finalize`,
      JSON.stringify({ kind: kind.value }),
    );
    byId("finalize").close();
  });
  if (!fields) return;
  show(byId("finalize-title"), `Finalize ${cache.name}`);
  fields.kind[0].disabled = cache.state === "soft";
  fields.kind.value = cache.state === "soft" ? "hard" : "soft";
  const { confirmation } = fields;
  confirmation.oninput = () =>
    confirmation.setCustomValidity(
      confirmation.value.trim() === cache.name ? "" : `Type ${cache.name}`,
    );
}

/** `current` gives the latest catalogue. */
export function upload(current) {
  const fields = open("upload", send);
  if (!fields) return;
  const { file, model, version, cache } = fields;
  const existing = () => current().served.find((each) => each.name === model.value);
  const explain = () => {
    const replaces = existing()?.versions?.includes(Number(version.value));
    show(
      byId("upload-effect"),
      replaces && `This replaces version ${version.value} of ${model.value}.`,
    );
  };
  // The next version, so that nothing is replaced unless the user says so.
  const suggest = () => {
    version.value = (existing()?.version ?? 0) + 1;
    cache.value = existing()?.cache?.name ?? cache.value;
    explain();
  };
  show(
    cache,
    current().caches.map(({ name, state }) => h("option", { value: name }, `${name} (${state})`)),
  );
  cache.value = "default";
  let named = false;
  file.onchange = () => {
    const stem = file.files[0]?.name.replace(/\.onnx$/i, "") ?? "";
    if (!named)
      model.value = stem
        .replace(/[^\w.-]+/g, "-")
        .replace(/^[.-]+|-+$/g, "")
        .slice(0, 128);
    suggest();
  };
  model.oninput = () => {
    named = model.value !== "";
    suggest();
  };
  version.oninput = explain;
  suggest();
}

async function send({ file, model, version, cache }) {
  const bar = byId("upload").querySelector("progress");
  // Once all is sent the server packs, for a time that it does not foretell.
  const onProgress = (done) => (done < 1 ? (bar.value = done) : bar.removeAttribute("value"));
  const query = new URLSearchParams({
    version: version.valueAsNumber,
    cache: cache.value || "default",
  });
  bar.hidden = false;
  try {
    const added = await change(
      "PUT",
      `api/v1/models/${model.value}?${query}`,
      file.files[0],
      onProgress,
    );
    const { hits, misses, bytes: total, bytes_shared: shared } = added.cache;
    return (
      `${added.name} version ${added.version} is serving. Already packed: ${count(hits)} of ` +
      `${plural(hits + misses, "layer")}, ${bytes(shared)} of ${bytes(total)}.`
    );
  } finally {
    bar.hidden = true;
  }
}
