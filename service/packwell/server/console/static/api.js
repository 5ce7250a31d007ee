// Calls the server, and asks for a token when it wants one. Paths are relative, for proxies' sake.

import { byId } from "./dom.js";

const TOKEN = "packwell-token";
const READ_TIMEOUT_MS = 30_000;
const dialog = byId("token");
let asking = null;

export class Refusal extends Error {
  constructor(status, body) {
    let message = `The server answered with status ${status}`;
    try {
      message = JSON.parse(body).error ?? message;
    } catch {
      // A proxy's page.
    }
    super(message);
    this.needsToken = status === 401 || status === 403;
  }
}

dialog.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN, event.target.elements.token.value.trim());
  dialog.close("saved");
});

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));

/** Resolves to whether a token was saved. */
export function askForToken(reason) {
  asking ??= new Promise((resolve) => {
    byId("token-reason").textContent = reason;
    dialog.returnValue = "";
    dialog.onclose = () => {
      asking = null;
      dialog.querySelector("form").reset();
      resolve(dialog.returnValue === "saved");
    };
    dialog.showModal();
  });
  return asking;
}

// Not fetch, which cannot report an upload's progress.
function send(method, path, body, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    if (method === "GET") request.timeout = READ_TIMEOUT_MS;
    if (hasToken()) {
      const octets = new TextEncoder().encode(sessionStorage.getItem(TOKEN));
      request.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...octets)}`);
    }
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = request.ontimeout = () => reject(new Error("The server does not answer"));
    request.onload = () => {
      const { status, responseText } = request;
      if (status < 300) resolve(responseText);
      else reject(new Refusal(status, responseText));
    };
    request.send(body);
  });
}

export const getText = (path) => send("GET", path);
export const get = async (path) => JSON.parse(await getText(path));
export const search = async (path) => JSON.parse(await send("POST", path));

export async function change(method, path, body, onProgress) {
  for (;;) {
    try {
      return JSON.parse(await send(method, path, body, onProgress));
    } catch (error) {
      const reason = `This needs the admin token. The server says: ${error.message}.`;
      if (!error.needsToken || !(await askForToken(reason))) throw error;
    }
  }
}

export async function entriesOf(cache) {
  const pages = [];
  for (let after = ""; after !== null; after = pages.at(-1).next) {
    pages.push(await get(`api/v1/caches/${cache}/entries?limit=10000&after=${after}`));
  }
  return pages.flatMap((page) => page.entries);
}
