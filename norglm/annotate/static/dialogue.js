// The form of `qa_summary`: turns, the summary, and suggestions. A suggestion is outside the content until it is used.

import * as choices from "./choices.js";
import { messages, postJson } from "./requests.js";

const pendingRequests = new WeakMap();
const offeredSuggestions = new WeakMap();
const dismissedQuestions = [];

const getTextarea = (field) => field.querySelector("textarea");
const getSummaryField = (form) => form.querySelector("#summary .field");
const notifyChange = (element) => element.dispatchEvent(new Event("input", { bubbles: true }));

function readField(field) {
  return { text: getTextarea(field).value, suggestion: JSON.parse(field.dataset.suggestion) };
}

function writeField(field, { text, suggestion }) {
  getTextarea(field).value = text;
  field.dataset.suggestion = JSON.stringify(suggestion);
}

/** Add a text to the field. What the annotator has typed is never replaced. */
function appendToField(field, { text, suggestion }) {
  const current = readField(field);
  const separator = field.dataset.kind === "summary" ? "\n" : " ";
  const hasText = Boolean(current.text.trim());
  writeField(field, {
    text: hasText ? current.text.trimEnd() + separator + text : text,
    suggestion,
  });
  notifyChange(field);
}

function appendTurn(form, turn = null) {
  const element = form.querySelector("#empty-turn").content.firstElementChild.cloneNode(true);
  form.querySelector("#turns").append(element);
  if (turn) element.querySelectorAll(".field").forEach((field) => writeField(field, turn[field.dataset.kind]));
  return element;
}

function toggleRemoval(element) {
  element.querySelector(".stack").inert = element.classList.toggle("removed");
  notifyChange(element);
}

/** Add a turn from a conflicting revision. It replaces one with the same question or answer, which can be undone. */
function copyTurn(form, turn) {
  const matchingField = [...form.querySelectorAll(".turn:not(.removed) .field")].find(
    (field) => readField(field).text.trim() === turn[field.dataset.kind].text,
  );
  const element = appendTurn(form, turn);
  if (matchingField) {
    matchingField.closest(".turn").after(element);
    toggleRemoval(matchingField.closest(".turn"));
  }
  notifyChange(element);
}

export function readContent(form) {
  const turns = [...form.querySelectorAll(".turn:not(.removed)")].map((turn) => {
    const [question, answer] = [...turn.querySelectorAll(".field")].map(readField);
    return { question, answer };
  });
  return { turns, summary: readField(getSummaryField(form)), ...choices.readContent(form) };
}

export function writeContent(form, content) {
  form.querySelector("#turns").replaceChildren();
  content.turns.forEach((turn) => appendTurn(form, turn));
  writeField(getSummaryField(form), content.summary);
  choices.writeContent(form, content);
}

/** Return whether the server would take `first` as an approval of `second`. */
export function isEquivalent(first, second) {
  const serializeField = ({ text, suggestion }) => [text.trim(), suggestion?.text, suggestion?.model];
  const serializeContent = ({ turns, summary, covers_summary }) => {
    const nonEmptyTurns = turns.filter(({ question, answer }) => question.text.trim() || answer.text.trim());
    const fields = [...nonEmptyTurns.flatMap(({ question, answer }) => [question, answer]), summary];
    return JSON.stringify([fields.map(serializeField), covers_summary]);
  };
  return serializeContent(first) === serializeContent(second);
}

function showSuggestion(field, state, text) {
  const panel = field.querySelector(".suggestion");
  panel.hidden = false;
  panel.dataset.state = state;
  panel.querySelector("p").textContent = text;
}

async function requestSuggestion(form, itemId, field) {
  if (!field?.querySelector(".suggestion") || pendingRequests.has(field)) return;
  const { kind } = field.dataset;
  const question = kind === "answer" ? getTextarea(field.closest(".turn")).value.trim() : "";
  if (kind === "answer" && !question) return showSuggestion(field, "failed", messages.script_needs_question);
  closeSuggestion(field, true);
  // Decoding is greedy, so a dismissed question must be in the prompt, or it would be suggested again.
  const questions = [...readContent(form).turns.map((turn) => turn.question.text.trim()), ...dismissedQuestions];
  const controller = new AbortController();
  pendingRequests.set(field, controller);
  showSuggestion(field, "pending", messages.script_generating);
  try {
    const body = { kind, question, questions: questions.filter(Boolean) };
    const suggestion = await postJson(`/items/${itemId}/suggestion`, body, controller.signal);
    offeredSuggestions.set(field, suggestion);
    showSuggestion(field, "ready", suggestion.text);
  } catch (error) {
    if (!controller.signal.aborted) showSuggestion(field, "failed", error.message);
  } finally {
    pendingRequests.delete(field);
  }
}

function closeSuggestion(field, isDismissed) {
  const suggestion = offeredSuggestions.get(field);
  if (suggestion && isDismissed && field.dataset.kind === "question") dismissedQuestions.push(suggestion.text);
  offeredSuggestions.delete(field);
  pendingRequests.get(field)?.abort();
  field.querySelector(".suggestion").hidden = true;
  getTextarea(field).focus();
}

function useSuggestion(field) {
  const suggestion = offeredSuggestions.get(field);
  appendToField(field, { text: suggestion.text, suggestion });
  closeSuggestion(field, false);
}

function focusNextField(form, field) {
  const fields = [...form.querySelectorAll(".turn:not(.removed) .field"), getSummaryField(form)];
  const nextField = fields[fields.indexOf(field) + 1];
  if (nextField) getTextarea(nextField).focus();
}

export function initializeForm(form, itemId) {
  const addTurn = () => getTextarea(appendTurn(form)).focus();
  const actions = {
    add: addTurn,
    suggest: (field) => requestSuggestion(form, itemId, field),
    dismiss: (field) => closeSuggestion(field, true),
    edit: useSuggestion,
    accept(field) {
      useSuggestion(field);
      focusNextField(form, field);
    },
    remove: (_, button) => toggleRemoval(button.closest(".turn")),
    "copy-turn"(_, button) {
      button.disabled = true;
      copyTurn(form, JSON.parse(button.value));
    },
  };
  form.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    actions[button?.dataset.action]?.(button.closest(".field"), button);
  });
  // This runs in the capture phase, before the draft is read. A field that was emptied is no longer a suggestion.
  const dropClearedSuggestion = ({ target }) => {
    if (target.matches(".field textarea") && !target.value.trim()) target.closest(".field").dataset.suggestion = "null";
  };
  form.addEventListener("input", dropClearedSuggestion, true);
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.isComposing || form.inert) return;
    const field = event.target.closest(".field");
    const isInQuestion = field?.dataset.kind === "question" && event.target.matches("textarea");
    if (event.altKey && event.key === "Enter") addTurn();
    else if (event.altKey && event.code === "KeyG") requestSuggestion(form, itemId, field);
    else if (event.key === "Enter" && isInQuestion) focusNextField(form, field);
    else if (event.key === "Escape" && field?.querySelector(".suggestion")) closeSuggestion(field, true);
    else return;
    event.preventDefault();
  });
}
