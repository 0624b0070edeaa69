// Calls to the coordinator. The key stays in this tab, and travels only in a header.

const STORED = "kvrelay-key";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let key = "";
try {
  key = sessionStorage.getItem(STORED) ?? "";
} catch {
  // Storage is blocked, so a reload asks again.
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    if (key) sessionStorage.setItem(STORED, key);
    else sessionStorage.removeItem(STORED);
  } catch {
    // As above.
  }
}

export async function call(path, signal, body) {
  if (!/^[!-~]*$/.test(key)) throw new Refusal(401, "no header can carry this key");
  const response = await fetch(path, {
    signal,
    // Not `authorization`, which a proxy in front may be using.
    headers: { ...(key && { "x-api-key": key }), ...(body && { "content-type": "application/json" }) },
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  });
  if (response.ok) return response;
  const told = await response.json().catch(() => null);
  throw new Refusal(response.status, told?.error?.message ?? `HTTP ${response.status}`);
}

// The JSON of each server-sent event.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("the stream broke off");
}
