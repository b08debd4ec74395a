// The conversation. A model with no chat template continues each text instead, with no history.
import { byId, element, setText } from "./dom.js";
import { Reply } from "./reply.js";
import { explain, stream } from "./server.js";
import { offerSettings, readSettings } from "./settings.js";

/** @typedef {{ role: string, content: string }} Message */

const COMPLETION_TOKENS = 128; // the route's own default of 16 shows too little
const FOLLOW_PIXELS = 40;

const panel = byId("chat", HTMLElement);
const transcript = byId("transcript", HTMLElement);
const composer = byId("composer", HTMLFormElement);
const input = byId("message", HTMLTextAreaElement);
const button = byId("send", HTMLButtonElement);

let isChat = true;
/** @type {Message[]} */
let history = [];
/** @type {AbortController | null} */
let running = null;
let isFollowing = true;

/** @param {import("./status.js").Model} model */
export function offerChat(model) {
  const wasHidden = panel.hidden;
  isChat = model.task === "chat";
  panel.hidden = !isChat && model.task !== "completion";
  setText(byId("chat-title", HTMLElement), isChat ? "Chat" : "Completion");
  input.placeholder = isChat ? "Write a message" : "Write the start of a text";
  transcript.dataset.hint = isChat
    ? "Send a message to try the model. The conversation stays in this tab."
    : "This model has no chat template, so it continues the text that you send.";
  offerSettings(model);
  if (wasHidden && !panel.hidden) input.focus({ preventScroll: true });
}

/** Keeps the end in view, unless the reader has scrolled up. Reading the height costs a layout, so once a frame. */
function follow() {
  if (isFollowing) transcript.scrollTop = transcript.scrollHeight;
  if (running) requestAnimationFrame(follow);
}

/**
 * @param {string} text
 * @param {{ system: string, fields: Record<string, unknown> }} settings
 * @param {AbortSignal} signal
 */
function ask(text, { system, fields }, signal) {
  const body = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true }, ...fields };
  if (!isChat) return stream("v1/completions", { prompt: text, max_tokens: COMPLETION_TOKENS, ...body }, signal);
  const opening = system ? [{ role: "system", content: system }] : [];
  const messages = [...opening, ...history, { role: "user", content: text }];
  return stream("v1/chat/completions", { messages, ...body }, signal);
}

async function send() {
  const text = input.value;
  const settings = text.trim() ? readSettings() : null;
  if (!settings) return;
  const { signal } = running = new AbortController();
  const turns = history; // which Clear may replace meanwhile
  const reply = new Reply(String(settings.fields.lora_path ?? ""));
  transcript.append(element("p", { class: "text prompt" }, text), reply.element);
  input.value = "";
  button.textContent = "Stop";
  isFollowing = true;
  follow();
  try {
    for await (const chunk of ask(text, settings, signal)) reply.add(/** @type {import("./reply.js").Chunk} */ (chunk));
  } catch (failure) {
    if (signal.aborted) reply.stop();
    else reply.fail(explain(failure));
    if (!signal.aborted && !reply.text) input.value ||= text;
  }
  reply.end();
  // Many templates insist that the roles take turns.
  if (reply.text) turns.push({ role: "user", content: text }, { role: "assistant", content: reply.text });
  running = null;
  button.textContent = "Send";
}

let lastScrollTop = 0;
transcript.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  if (scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS && scrollTop >= lastScrollTop) isFollowing = true;
  else if (scrollTop < lastScrollTop) isFollowing = false;
  lastScrollTop = scrollTop;
});

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});

input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});

byId("clear", HTMLButtonElement).addEventListener("click", () => {
  running?.abort();
  history = [];
  transcript.replaceChildren();
  input.focus();
});
