// Calls the server, with the token that this tab keeps.

import { refusalOf } from "./refusals.js";

const TOKEN = "packwell-token";
const READ_TIMEOUT_MS = 30_000;
const MOST_TRIES = 4;
const LONGEST_RETRY_SECONDS = 10;

export const keptToken = () => sessionStorage.getItem(TOKEN) ?? "";
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

export const textOf = (bytes) => new TextDecoder().decode(bytes);

/** The least time between two requests, which for a key keeps the page within its rate. */
export const pace = { intervalMs: 0, nextMs: 0 };

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function takeTurn() {
  const waitMs = Math.max(0, pace.nextMs - performance.now());
  pace.nextMs = performance.now() + waitMs + pace.intervalMs;
  if (waitMs > 0) await sleep(waitMs);
}

/** Resolves to the finished request. Past a key's rate, it waits and sends again. */
export async function send(method, path, options = {}) {
  for (let tries = 1; ; tries++) {
    await takeTurn();
    const request = await exchange(method, path, options);
    const isPage = request.getResponseHeader("Content-Type")?.startsWith("text/html");
    if (request.status < 300 && !isPage) return request;
    const seconds = request.status === 429 ? Number(request.getResponseHeader("Retry-After")) : 0;
    if (!(seconds > 0 && seconds <= LONGEST_RETRY_SECONDS) || tries === MOST_TRIES) {
      throw refusalOf(request.status, textOf(request.response));
    }
    await sleep(1000 * seconds);
  }
}

/** It avoids fetch, which cannot report an upload's progress to a dialog's `activity`. */
function exchange(method, path, { body, headers = {}, token = keptToken(), activity }) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = "arraybuffer";
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    if (token) {
      const octets = new TextEncoder().encode(token);
      request.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...octets)}`);
    }
    if (activity) activity.follow(body ? request.upload : request, () => request.abort());
    else if (method === "GET") request.timeout = READ_TIMEOUT_MS;
    request.onabort = () => reject(new Error("It was stopped."));
    request.onerror = request.ontimeout = () => reject(new Error("The server does not answer."));
    request.onload = () => resolve(request);
    request.send(body);
  });
}

export const jsonOf = (request) => JSON.parse(textOf(request.response) || null);

export const call = async (...request) => jsonOf(await send(...request));

/** Builds a query string, and leaves out the parameters that are empty. */
export function withQuery(path, parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return query.size ? `${path}?${query}` : path;
}

export const get = (path, parameters = {}) => call("GET", withQuery(path, parameters));

/** Does as `get` does, but resolves to null for what is not there. */
export const find = (...request) =>
  get(...request).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
