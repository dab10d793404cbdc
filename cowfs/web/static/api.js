// Requests to `cowfs ui`. This module's own address holds the token.

const address = (route) => new URL(`../api/${route}`, import.meta.url);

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
    throw new Failure({
      code: "unreachable",
      message: "`cowfs ui` no longer answers",
      hint: "Your history is kept. Run `cowfs ui` again and open the address that it prints.",
    });
  }
  if (response.ok) return response.json();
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

export const fileAddress = (route, source) =>
  `${address(route)}?source=${encodeURIComponent(JSON.stringify(source))}`;

export const textPage = (source, page) => request(fileAddress(`text/${page}`, source));
