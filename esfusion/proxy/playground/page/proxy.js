// The page's calls. The proxy does all searching, statistics and reading of files.

export const RETRY_MS = 2000;

export const pause = (ms) => new Promise((done) => setTimeout(done, ms));

// An error has `mayPass` if the same call could work later. A missing index may be loaded again.
export async function call(route, body, signal) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal };
  // A page that was opened with a password in its URL may not fetch a relative one.
  const response = await fetch(`${location.origin}${location.pathname}/${route}`, options).catch(() => {
    throw Object.assign(new Error("The proxy does not answer. Is it still running?"), { mayPass: true });
  });
  const data = await response.json().catch(() => null);
  if (response.ok && data) return data;
  const reason = data?.error?.reason ?? `The proxy answered with status ${response.status}.`;
  throw Object.assign(new Error(reason), { status: response.status, mayPass: response.status >= 500 || [404, 429].includes(response.status) });
}

export const described = (error) => (error.mayPass ? `${error.message.replace(/(?<![.?])$/, ".")} Trying again…` : error.message);
