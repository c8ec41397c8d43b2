// Calls to the server's routes.

import { store, stored } from "./storage.js";

const SECONDS = 15; // that a call may take, and one more for each BYTES_A_SECOND that it sends
const BYTES_A_SECOND = 100_000;

export const token = () => stored("token") ?? "";
export const setToken = (text) => store("token", text);

// `status` is 0 if no answer came.
class RequestError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
    this.mayPass = ![400, 413].includes(status); // these are faults of the request itself
  }
}

// Returns the reply's body. The time limit covers that too, since a server may hang partway.
async function send(path, body) {
  const headers = token() ? { Authorization: `Bearer ${token()}` } : {};
  const seconds = SECONDS + Math.floor((body?.size ?? body?.length ?? 0) / BYTES_A_SECOND);
  const stop = new AbortController();
  const timer = setTimeout(() => stop.abort(), 1000 * seconds);
  let reply, content;
  try {
    reply = await fetch(path, { headers, body, method: body ? "POST" : "GET", cache: "no-store", signal: stop.signal });
    content = await reply.text();
  } catch {
    const why = stop.signal.aborted ? `didn’t answer within ${seconds} seconds.` : "can’t be reached. Is it still running?";
    throw new RequestError(0, `The server ${why}`);
  } finally {
    clearTimeout(timer);
  }
  if (reply.ok) return content;
  const failure = reply.headers.get("Content-Type") === "application/json" && JSON.parse(content).error;
  throw new RequestError(reply.status, failure?.message ?? `The server answered ${reply.status}.`);
}

const json = async (path, body) => JSON.parse(await send(path, body));

export const listModels = async () => (await json("explorer/models")).models;

export const cardPath = ({ name, version }) => `explorer/models/${encodeURIComponent(name)}/card?version=${version}`;

export const readCard = (listed) => send(cardPath(listed));

// Every call names the listed version, so that concepts and answers belong together. Its number
// may have been used again, so an answer counts only if `isStillServed()` resolves to true.
export async function openModel(listed, isStillServed) {
  const [path, version] = [`models/${encodeURIComponent(listed.name)}`, `?version=${listed.version}`];
  const [{ model }, details] = await Promise.all([json(`v1/${path}${version}`), json(`explorer/${path}${version}`)]);
  const [fetching, fetched] = [new Map(), new Map()];
  return {
    ...model,
    ...details,
    concepts: model.concepts.map((concept, id) => ({ ...concept, ...details.concepts[id] })),
    columns: (model.table?.columns ?? []).map((column, index) => ({ ...column, ...details.columns[index] })),
    async predict(request) {
      const asking = json(`v1/${path}:predict${version}`, JSON.stringify(request));
      const [reply, isServed] = await Promise.all([asking, isStillServed()]);
      if (!isServed) throw new RequestError(0, "The server’s model has changed.");
      return reply;
    },
    preview: (file) => json(`explorer/${path}/preview`, file),
    fetched, // by id: what `concept` has given so far
    // A concept's exemplars, and its shape if it has one.
    async concept(id) {
      if (!fetching.has(id)) fetching.set(id, json(`v1/${path}/concepts/${id}${version}`));
      try {
        return fetched.set(id, await fetching.get(id)).get(id);
      } catch (error) {
        fetching.delete(id);
        throw error;
      }
    },
  };
}
