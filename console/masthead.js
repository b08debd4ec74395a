// The top of the page: the model, the server's state, and the question for the key.
import { byId, setText } from "./dom.js";
import { joined } from "./format.js";
import { setKey } from "./server.js";
import { describeState, readStatus } from "./status.js";

const pill = byId("state", HTMLElement);
const notice = byId("notice", HTMLElement);
const askButton = byId("ask-key", HTMLButtonElement);
const dialog = byId("key-dialog", HTMLDialogElement);
const keyInput = byId("key", HTMLInputElement);
const keyError = byId("key-error", HTMLElement);

let shownState = "";

/** @param {string} state */
export function showState(state) {
  if (state === shownState) return;
  shownState = state;
  const { label, tone, notice: text } = describeState(state);
  pill.textContent = label;
  pill.dataset.tone = notice.dataset.tone = tone;
  notice.hidden = !text;
  setText(byId("notice-text", HTMLElement), text ?? "");
  askButton.hidden = state !== "locked";
  if (state === "locked") dialog.showModal();
  else dialog.close();
}

/** @param {import("./status.js").Model} model */
export function showModel(model) {
  document.title = `${model.name} · Sluice`;
  setText(byId("model-name", HTMLElement), model.name);
  const context = `${model.context_tokens.toLocaleString("en")}-token context`;
  setText(byId("model-facts", HTMLElement), joined(model.architecture, context));
}

/** @param {() => void} onAccepted */
export function listenForKey(onAccepted) {
  askButton.addEventListener("click", () => dialog.showModal());
  byId("key-form", HTMLFormElement).addEventListener("submit", async (event) => {
    event.preventDefault();
    keyError.textContent = "";
    setKey(keyInput.value.trim());
    if ((await readStatus()).state === "locked") {
      keyError.textContent = "The server refused that key.";
      keyInput.select();
    } else {
      keyInput.value = "";
      onAccepted();
    }
  });
}
