// Requests to the server, and the browser's copy of each draft that the server has not acknowledged.

export const messages = JSON.parse(document.body.dataset.messages);
const { csrfToken, rootPath, storagePrefix } = document.body.dataset;
const REQUEST_TIMEOUT_MS = 15_000;

/** Return the JSON response. Throw an error with the HTTP `status`, if any, and a message for the annotator. */
export async function postJson(path, body = {}, signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS)) {
  let response;
  let result;
  try {
    response = await fetch(rootPath + path, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-CSRF-Token": csrfToken },
      // The server rejects half of a surrogate pair, which an input method or a paste can leave in a field.
      body: JSON.stringify(body, (_, value) => (typeof value === "string" ? value.replace(/\p{Cs}/gu, "\ufffd") : value)),
      signal,
    });
    result = await response.json();
  } catch {
    throw new Error(messages.script_offline);
  }
  if (!response.ok) throw Object.assign(new Error(result.message), { status: response.status });
  return result;
}

/** Return a key for this page's local draft. Two tabs with the same item do not share one. */
export function createDraftKey() {
  return `${storagePrefix}${Date.now()}:${Math.random()}`;
}

/** Return the annotator's local drafts as `{key, itemId, body}`, oldest first. */
export function listLocalDrafts() {
  try {
    const keys = Object.keys(localStorage).filter((key) => storagePrefix && key.startsWith(storagePrefix));
    return keys.sort().map((key) => ({ key, ...JSON.parse(localStorage.getItem(key)) }));
  } catch {
    return []; // The browser blocks storage.
  }
}

/** Store `value`, or remove the entry if it is null. Return false if storage is full or blocked. */
export function setLocalValue(key, value) {
  try {
    if (value === null) localStorage.removeItem(key);
    else localStorage.setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** Send the local drafts that other pages left. One that fails stays for the next page. */
export async function uploadLocalDrafts(drafts) {
  for (const { key, itemId, body } of drafts) {
    const storedValue = localStorage.getItem(key);
    try {
      await postJson(`/items/${itemId}/draft`, body);
    } catch {
      continue;
    }
    // The draft's tab may still be open, and may have changed it.
    if (localStorage.getItem(key) === storedValue) setLocalValue(key, null);
  }
}
