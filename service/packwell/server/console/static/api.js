// Calls the server, with the token that this tab keeps.

const TOKEN = "packwell-token";
const READ_TIMEOUT_MS = 30_000;

export const keptToken = () => sessionStorage.getItem(TOKEN) ?? "";
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

export class Refusal extends Error {
  constructor(status, body) {
    let message = `The server answered with status ${status}`;
    try {
      message = JSON.parse(body).error ?? message;
    } catch {
      // The body is not JSON, as when a proxy answers with its own page.
    }
    super(message);
    this.status = status;
  }
}

export const textOf = (bytes) => new TextDecoder().decode(bytes);

/** Resolves to the finished request. It avoids fetch, which cannot report an upload's progress. */
export function send(method, path, { body, headers = {}, token = keptToken(), onProgress } = {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = "arraybuffer";
    if (method === "GET") request.timeout = READ_TIMEOUT_MS;
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    if (token) {
      const octets = new TextEncoder().encode(token);
      request.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...octets)}`);
    }
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = request.ontimeout = () => reject(new Error("The server does not answer"));
    request.onload = () => {
      if (request.status < 300) resolve(request);
      else reject(new Refusal(request.status, textOf(request.response)));
    };
    request.send(body);
  });
}

export const call = async (...request) =>
  JSON.parse(textOf((await send(...request)).response) || null);

/** Builds a query string, and leaves out the parameters that are empty. */
export function withQuery(path, parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return query.size ? `${path}?${query}` : path;
}

export const get = (path, parameters = {}) => call("GET", withQuery(path, parameters));
