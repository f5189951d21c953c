// The controls that every page has.

import { listLocalDrafts, postJson, setLocalValue, uploadLocalDrafts } from "./requests.js";

const COOKIE_SECONDS = 365 * 24 * 3600;
const { projectId, rootPath } = document.body.dataset;
const rootPathKey = `root:${projectId}`;

/** Open a colleague's or a bookmarked address under this browser's login. Other ports cannot read `localStorage`. */
function redirectToOwnLogin() {
  const ownRootPath = JSON.parse(localStorage.getItem(rootPathKey));
  // Pages only: another site must not be able to start an export through this redirect.
  const pagePath = location.pathname.match(/\/(items(\/\d+)?|overview)?$/)?.[0];
  if (ownRootPath && pagePath && !location.pathname.startsWith(ownRootPath)) {
    location.replace(ownRootPath + pagePath + location.search);
  }
}

document.querySelector("#language").addEventListener("click", ({ target }) => {
  document.cookie = `norglm_language=${target.value}; path=/; max-age=${COOKIE_SECONDS}; samesite=lax`;
  location.reload();
});

document.querySelector("#log-out")?.addEventListener("click", async () => {
  try {
    await postJson("/logout");
    setLocalValue(rootPathKey, null);
    location.assign("/");
  } catch (error) {
    alert(error.message);
  }
});

for (const time of document.querySelectorAll("time")) {
  const locale = document.documentElement.lang === "nb" ? "nb" : "en-GB";
  time.textContent = new Date(time.dateTime).toLocaleString(locale, { dateStyle: "medium", timeStyle: "short" });
}

if (rootPath) setLocalValue(rootPathKey, rootPath);
else redirectToOwnLogin();

const instructions = document.querySelector("#instructions");
if (instructions) {
  const key = `closed:${document.body.dataset.storagePrefix}${instructions.dataset.mode}`;
  instructions.addEventListener("toggle", () => setLocalValue(key, instructions.open ? null : true));
  instructions.open = !localStorage.getItem(key);
} else {
  uploadLocalDrafts(listLocalDrafts()); // On a page with instructions, editor.js does this.
}
