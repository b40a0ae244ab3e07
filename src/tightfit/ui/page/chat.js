// The chat's controller. It keeps the conversation in localStorage, and gets answers from chat_routes.py.
// Gradio runs it with `props` and `trigger`. chat_tab.py connects the events "change" and "undo" to the components.

const STORAGE_VERSION = 1;
const DRAFT_KEY = `${props.storage_key}:draft`;
const ANSWERS_URL = `${location.origin}${location.pathname}console/answers`;
const READ_TIMEOUT_MS = 10_000;
const RETRY_MS = 1000;
const BUSY = "An answer is still being written. Wait for it or press Stop, and then send your message.";
const RECONNECTING = "The connection to the server was lost. Reconnecting…";

/**
 * A turn has `user`, `reasoning`, `content` and `notices`. The first `droppedTurns` no longer fit the context.
 * While the last turn is being answered, `pending` has the answer's `id`, and the `offsets` of the text that was read.
 */
function emptyConversation() {
  return { version: STORAGE_VERSION, turns: [], droppedTurns: 0, pending: null, speedHtml: props.idle_speed_html };
}

let conversation = emptyConversation();
/** Text that is on its way back to the message box. */
let unsent = "";

function showAlert(text) {
  document.getElementById("chat-alert").textContent = text;
}

function hideAlert(text) {
  if (document.getElementById("chat-alert").textContent === text) showAlert("");
}

// Storage

/** What this tab last read or wrote. */
let storedText = null;

/** Stores the conversation, unless another tab has stored a newer one while this tab was asleep. */
function save() {
  try {
    if (localStorage.getItem(props.storage_key) !== storedText) return load();
    const text = JSON.stringify(conversation);
    localStorage.setItem(props.storage_key, text);
    storedText = text;
  } catch {
    showAlert("The browser's storage is full or turned off, so a reload would lose the latest messages.");
  }
}

/** Shows the stored conversation, and goes on reading its answer if it has one under way. */
function load() {
  try {
    storedText = localStorage.getItem(props.storage_key);
    const stored = JSON.parse(storedText);
    conversation = stored?.version === STORAGE_VERSION ? stored : emptyConversation();
  } catch {
    showAlert("The browser's storage cannot be read, so this is a new chat.");
    conversation = emptyConversation();
  }
  trigger("change");
  if (conversation.pending) readAnswer(conversation);
}

function saveBeforeLeaving() {
  const isUnconfirmed = conversation.pending && !conversation.pending.id;
  const draft = document.querySelector("#message textarea")?.value ?? "";
  if (conversation.pending?.id) save();
  sessionStorage.setItem(DRAFT_KEY, joinDrafts(isUnconfirmed ? conversation.turns.at(-1).user : "", draft));
}

function joinDrafts(...drafts) {
  return drafts.filter(Boolean).join("\n\n");
}

// Answers

/** Returns a route's JSON, or throws an error. The error has a `status` if the server has answered. */
async function request(path, options) {
  const response = await fetch(ANSWERS_URL + path, options);
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? body?.detail ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

function modelMessages(systemPrompt, message) {
  const messages = systemPrompt?.trim() ? [{ role: "system", content: systemPrompt }] : [];
  for (const turn of conversation.turns.slice(conversation.droppedTurns)) {
    // An answer that was stopped before its first word is an empty message, so that the roles alternate.
    const answer = { role: "assistant", content: turn.content, reasoning_content: turn.reasoning || undefined };
    messages.push({ role: "user", content: turn.user }, answer);
  }
  return [...messages, { role: "user", content: message }];
}

// Each function below is given the chat that it works on. New chat or another tab may replace that at any `await`.

async function startAnswer(chat, body) {
  try {
    const headers = { "content-type": "application/json" };
    chat.pending.id = (await request("", { method: "POST", headers, body: JSON.stringify(body) })).id;
  } catch (error) {
    if (chat !== conversation) return;
    if (error.status === 413) return takeBack(`The message is too long. ${error.message}`);
    return takeBack(error.status ? error.message : "The server cannot be reached, so the message was not sent.");
  }
  if (chat.pending.isStopping || chat !== conversation) stopAnswer(chat);
  if (chat !== conversation) return;
  save();
  readAnswer(chat);
}

async function readAnswer(chat) {
  const pending = chat.pending;
  const turn = chat.turns.at(-1);
  while (chat === conversation && chat.pending === pending) {
    const path = `/${pending.id}?${new URLSearchParams(pending.offsets)}`;
    const update = await request(path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) }).catch(error => error);
    if (chat !== conversation) return;
    if (!(update instanceof Error)) {
      hideAlert(RECONNECTING);
      applyUpdate(update, turn);
    } else if (update.status < 500) {
      finish(update.message);
    } else {
      showAlert(RECONNECTING);
      await new Promise(resolve => setTimeout(resolve, RETRY_MS));
      if (pending.isStopping) stopAnswer(chat);
    }
  }
}

function applyUpdate(update, turn) {
  const pending = conversation.pending;
  if (update.is_finished && !update.is_accepted) return takeBack(update.error ?? "The answer was stopped.");
  const hasChanged = update.content || update.reasoning || update.speed_html !== conversation.speedHtml;
  turn.content += update.content;
  turn.reasoning += update.reasoning;
  turn.notices = update.notices;
  pending.offsets = update.offsets;
  if (update.is_accepted) conversation.droppedTurns = pending.firstTurn + update.dropped_turns;
  conversation.speedHtml = update.speed_html;
  if (update.is_finished) return finish(update.error);
  if (hasChanged) trigger("change");
}

function stopAnswer(chat) {
  if (!chat.pending) return;
  chat.pending.isStopping = true;
  // If this is lost, the server stops the answer once nobody reads it.
  if (chat.pending.id) request(`/${chat.pending.id}`, { method: "DELETE" }).catch(() => {});
}

/** Ends the answer that is under way, with a notice if it ended early. */
function finish(notice) {
  if (notice) conversation.turns.at(-1).notices.push(notice);
  conversation.pending = null;
  hideAlert(BUSY);
  hideAlert(RECONNECTING);
  save();
  trigger("change");
}

/** Returns the last message, which the model never got, to the message box. */
function takeBack(reason) {
  unsent = conversation.turns.pop().user;
  conversation.speedHtml = conversation.pending.previousSpeedHtml;
  finish();
  showAlert(reason);
  trigger("undo");
}

// Scrolling

let followsEnd = true;

/** Keeps the end of the conversation in view, from when the reader is at the end until they scroll up. */
function followEnd(container) {
  let lastTop = 0;
  function noteScrolling(log) {
    if (log.scrollHeight - log.scrollTop - log.clientHeight < 2) followsEnd = true;
    else if (log.scrollTop < lastTop) followsEnd = false;
    lastTop = log.scrollTop;
  }
  function follow() {
    const log = container.querySelector("[role=log]");
    if (!log) return;
    noteScrolling(log); // its scroll event may not have fired yet
    if (followsEnd) log.scrollTop = log.scrollHeight;
    lastTop = log.scrollTop;
  }
  container.addEventListener("scroll", event => event.target.matches("[role=log]") && noteScrolling(event.target), true);
  new MutationObserver(follow).observe(container, { childList: true, characterData: true, subtree: true });
  new ResizeObserver(follow).observe(container);
}

// Copying

/** Returns the answer as the model wrote it, if `text` is an answer as Gradio was given it. Other text stays as it is. */
function asWritten(text) {
  const rendered = text.replace(DECOY, "");
  return conversation.turns.find(turn => inertMarkdown(turn.content) === rendered)?.content ?? text;
}

/** Gradio's button would copy the escaped Markdown that it renders, and has no option for another text. */
function copyAnswersAsWritten() {
  const clipboard = navigator.clipboard;
  if (clipboard) {
    const writeText = clipboard.writeText.bind(clipboard);
    clipboard.writeText = text => writeText(asWritten(text));
  }
  // Over plain HTTP from another machine there is no `navigator.clipboard`, and Gradio copies from a hidden box.
  document.addEventListener("copy", event => {
    if (!event.target.matches?.("body > textarea")) return;
    event.clipboardData.setData("text/plain", asWritten(event.target.value));
    event.preventDefault();
  });
}

// What the components call

window.tightfitChat = {
  isRestored: false,

  /** Shows what the browser has stored, once the components are ready. */
  restore() {
    followEnd(document.getElementById("conversation"));
    copyAnswersAsWritten();
    load();
    addEventListener("storage", event => event.key === props.storage_key && load());
    addEventListener("pageshow", event => event.persisted && load());
    addEventListener("pagehide", saveBeforeLeaving);
    // A phone may discard a hidden page without any further event.
    document.addEventListener("visibilitychange", () => document.hidden && saveBeforeLeaving());
    unsent = sessionStorage.getItem(DRAFT_KEY) ?? "";
    if (unsent) trigger("undo");
    this.isRestored = true;
  },

  /** Starts an answer, and returns what the message box should then hold. */
  send(message, systemPrompt, temperature, maxTokens) {
    let refusal = "";
    if (conversation.pending) refusal = BUSY;
    else if (!message?.trim()) refusal = "The message is empty.";
    else if (temperature === null || !(temperature >= 0)) refusal = "Temperature must be a number, 0 or more.";
    else if (!Number.isSafeInteger(maxTokens) || maxTokens < 1) refusal = "Max tokens must be a whole number, 1 or more.";
    showAlert(refusal);
    if (refusal) return { __type__: "update" };

    const body = { messages: modelMessages(systemPrompt, message), temperature, max_tokens: maxTokens };
    conversation.turns.push({ user: message, reasoning: "", content: "", notices: [] });
    conversation.pending = {
      id: null,
      offsets: {},
      firstTurn: conversation.droppedTurns,
      previousSpeedHtml: conversation.speedHtml,
    };
    followsEnd = true;
    trigger("change");
    startAnswer(conversation, body);
    return "";
  },

  stop() {
    stopAnswer(conversation);
  },

  clear() {
    stopAnswer(conversation);
    conversation = emptyConversation();
    showAlert("");
    save();
    trigger("change");
  },

  /** Returns the values of the Chatbot and of the speed panel. */
  view() {
    return [chatbotMessages(conversation), conversation.speedHtml];
  },

  /** Returns the box's draft, after any text that has come back unsent. */
  withUnsent(draft) {
    const joined = joinDrafts(unsent, draft);
    unsent = "";
    return joined;
  },
};
