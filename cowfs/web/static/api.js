// Sends requests to the server of `cowfs ui`. The token is part of this module's own URL.

function address(route) {
  const url = new URL(`../api/${route}`, import.meta.url);
  const workspace = new URLSearchParams(location.search).get("workspace");
  if (workspace) url.searchParams.set("workspace", workspace);
  return url;
}

const UNREACHABLE = {
  code: "unreachable",
  message: "`cowfs ui` no longer answers",
  hint: "Run `cowfs ui` again and open the address that it prints.",
};

// Whether a request that failed may still have been carried out.
export const isAnswerLost = ({ code }) => ["unreachable", "disconnected", "internal"].includes(code);

class Failure extends Error {
  constructor({ code, message, hint }) {
    super(message);
    Object.assign(this, { code, hint });
  }
}

async function request(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Failure(UNREACHABLE);
  }
  if (response.ok) return response.json().catch(() => Promise.reject(new Failure(UNREACHABLE)));
  const message = `the request was refused: ${response.statusText}`;
  const { error } = await response.json().catch(() => ({ error: { code: "bad_request", message } }));
  throw new Failure(error);
}

export const call = (route, params = {}) =>
  request(address(route), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(params),
    // Under the page's own policy, no-referrer, a browser may send `Origin: null`.
    referrerPolicy: "strict-origin",
  });

export function fileAddress(route, source) {
  const url = address(route);
  url.searchParams.set("source", JSON.stringify(source));
  return url;
}

export const textPage = (source, page) => request(fileAddress(`text/${page}`, source));
