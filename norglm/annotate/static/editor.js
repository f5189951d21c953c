// Saves the form as a draft on every change, and submits it.

import * as choices from "./choices.js";
import * as dialogue from "./dialogue.js";
import { createDraftKey, listLocalDrafts, messages, postJson, setLocalValue, uploadLocalDrafts } from "./requests.js";

const SAVE_DELAY_MS = 300;
const RETRY_DELAY_MS = 2000;

const form = document.querySelector("#editor");
const submitButton = document.querySelector("#submit");
const problemText = document.querySelector("#problem");
const statusText = document.querySelector("#status");
const conflictPanel = document.querySelector("#conflict");
const isDialogue = form.dataset.task === "qa_summary";
const view = isDialogue ? dialogue : choices;
const { itemId, latestRevisionId } = JSON.parse(form.dataset.state);
const draftKey = createDraftKey();

let { baseRevisionId, draftVersion } = JSON.parse(form.dataset.state);
let changeCount = 0;
let savedChangeCount = 0;
let hasLocalCopy = true;
let saveTimer = null;
let lastRequest = Promise.resolve();

/** Run `sendRequest` after all earlier requests, so that an old draft never replaces a newer one. */
function enqueueRequest(sendRequest) {
  const request = lastRequest.then(sendRequest);
  lastRequest = request.catch(() => {});
  return request;
}

function buildBody() {
  const content = { comment: form.elements.comment.value, ...view.readContent(form) };
  return { content, base_revision_id: baseRevisionId, draft_version: draftVersion };
}

function writeContent(content) {
  view.writeContent(form, content);
  form.elements.comment.value = content.comment;
  form.elements.comment.closest("details").open = Boolean(content.comment);
}

function updateLocalCopy() {
  hasLocalCopy = setLocalValue(draftKey, savedChangeCount < changeCount ? { itemId, body: buildBody() } : null);
}

function showStatus(text, isError = false) {
  statusText.textContent = text;
  statusText.classList.toggle("error", isError);
}

function updateSubmitLabel() {
  if (!isDialogue || !latestRevisionId || conflictPanel) return;
  const isUnchanged = dialogue.isEquivalent(view.readContent(form), JSON.parse(form.dataset.latestContent));
  submitButton.textContent = isUnchanged ? messages.script_approve : messages.script_correct;
}

function recordChange() {
  changeCount += 1;
  updateLocalCopy();
  updateSubmitLabel();
  problemText.textContent = "";
  if (!statusText.classList.contains("error")) showStatus(messages.script_saving);
  scheduleSave(SAVE_DELAY_MS);
}

function scheduleSave(delayMs) {
  saveTimer ??= setTimeout(async () => {
    try {
      await enqueueRequest(saveDraft);
    } catch (error) {
      showStatus(`${error.message} ${hasLocalCopy ? messages.script_kept : messages.script_keep_open}`, true);
      scheduleSave(RETRY_DELAY_MS);
    }
  }, delayMs);
}

async function saveDraft() {
  clearTimeout(saveTimer);
  saveTimer = null;
  const sentChangeCount = changeCount;
  if (savedChangeCount === sentChangeCount) return;
  draftVersion = (await postJson(`/items/${itemId}/draft`, buildBody())).draft_version;
  savedChangeCount = sentChangeCount;
  updateLocalCopy();
  showStatus(savedChangeCount === changeCount ? messages.script_saved : messages.script_saving);
}

/** Run `sendRequests` while the form accepts no input, since that input would not be in the requests. */
async function runExclusively(sendRequests) {
  if (form.inert) return;
  const focusedElement = document.activeElement;
  form.inert = true;
  try {
    const isNavigating = await enqueueRequest(sendRequests);
    if (isNavigating) return;
  } catch (error) {
    problemText.textContent = error.message;
    scheduleSave(SAVE_DELAY_MS);
  }
  form.inert = false;
  focusedElement.focus();
}

async function submitContent() {
  const body = buildBody();
  if (conflictPanel) body.base_revision_id = latestRevisionId;
  let nextPath = null;
  try {
    nextPath = (await postJson(`/items/${itemId}/submit`, body)).next_path;
  } catch (error) {
    if (error.status !== 409) throw error; // On a conflict, the server has stored the content as a draft.
  }
  savedChangeCount = changeCount;
  updateLocalCopy();
  if (nextPath) {
    location.assign(nextPath);
  } else {
    location.hash = "changed";
    location.reload();
  }
  return true;
}

async function archiveDraft() {
  await saveDraft();
  await postJson(`/items/${itemId}/discard`);
  draftVersion = "";
}

async function useSavedVersion() {
  await archiveDraft();
  history.replaceState(null, "", location.pathname); // This removes #changed.
  location.reload();
  return true;
}

async function replaceContent(content) {
  await archiveDraft();
  writeContent(content);
  recordChange();
  scrollTo(0, 0);
}

function restoreLocalDrafts() {
  const localDrafts = listLocalDrafts();
  const latestDraft = localDrafts.findLast((draft) => draft.itemId === itemId);
  enqueueRequest(() => uploadLocalDrafts(localDrafts.filter((draft) => draft !== latestDraft)));
  if (!latestDraft) return;
  baseRevisionId = latestDraft.body.base_revision_id;
  draftVersion = latestDraft.body.draft_version;
  writeContent(latestDraft.body.content);
  recordChange();
  if (hasLocalCopy) setLocalValue(latestDraft.key, null);
}

form.addEventListener("input", recordChange);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  runExclusively(submitContent);
});
form.addEventListener("click", ({ target }) => {
  if (target.dataset.action === "discard") runExclusively(useSavedVersion);
  if (target.dataset.action === "restore") runExclusively(() => replaceContent(JSON.parse(target.value)));
  if (target.dataset.action === "copy-summary") {
    runExclusively(() => replaceContent({ ...buildBody().content, summary: JSON.parse(target.value) }));
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  const isShortcut = event.ctrlKey || event.metaKey;
  if (!isShortcut && !event.target.matches("input, body")) return;
  event.preventDefault();
  // Resolving a conflict takes the button, so that a repeated shortcut cannot replace an unread version.
  if (!conflictPanel && !event.repeat && (isShortcut || !isDialogue)) form.requestSubmit();
});
addEventListener("beforeunload", (event) => {
  if (savedChangeCount < changeCount && !hasLocalCopy) event.preventDefault();
});
addEventListener("pageshow", (event) => {
  if (event.persisted) location.reload(); // The back-forward cache has an outdated revision, and may have an inert form.
});

view.initializeForm(form, itemId);
restoreLocalDrafts();
updateSubmitLabel();
if (conflictPanel) conflictPanel.focus();
else if (isDialogue && !latestRevisionId) form.querySelector("textarea").focus({ preventScroll: true });
form.dataset.ready = "true";
