// The client for the JSON API and the event stream. The token is sent only in a header, and only to this origin.

const RETRY_MS = 1000;

async function request(path, query, options = {}) {
  const parameters = Object.entries(query).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item]));
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}`, ...options.headers };
  const response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`, { ...options, headers }).catch(() => {
    throw new Error("Foregone did not respond. It may have stopped");
  });
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).error ?? `status ${response.status}`);
  return response;
}

/** getJson("conversations", { limit: 10 }). Throws the server's error message on a non-2xx status. */
export async function getJson(path, query = {}) {
  return (await request(path, query)).json();
}

/** Like getJson, but a number that JavaScript would round keeps its digits, for JSON.stringify to show. */
export async function getExactJson(path) {
  const preserveNumber = (_, value, context) => (typeof value === "number" && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value);
  return JSON.parse(await (await request(path, {})).text(), preserveNumber);
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const events = (buffer + chunk.value).split("\n\n");
    buffer = events.pop();
    yield* events.map((event) => ({ id: event.match(/^id: (\d+)/m)[1], hasRecord: event.includes("\ndata: ") }));
  }
}

/** Follows /api/events until the signal aborts, resuming from its cursor. EventSource cannot send the token. */
export async function followEvents(filter, signal, { onChange, onState }) {
  let cursor = null;
  while (!signal.aborted) {
    try {
      const response = await request("events", filter, { signal, headers: cursor ? { "Last-Event-ID": cursor } : {} });
      onState(null);
      for await (const event of readEvents(response)) {
        // The first id is the stream's start. Records may have been written since the page was rendered.
        if (event.hasRecord || cursor === null) onChange();
        cursor = event.id;
      }
    } catch (error) {
      if (!signal.aborted) onState(error);
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}
