// The chat's settings. An empty one is not sent, so the server's default holds.
import { byId, element } from "./dom.js";

const form = byId("settings", HTMLFormElement);
const toggle = byId("toggle-settings", HTMLButtonElement);
const adapter = byId("adapter", HTMLSelectElement);

/** @param {boolean} isOpen */
function open(isOpen) {
  form.hidden = !isOpen;
  toggle.ariaExpanded = String(isOpen);
}

toggle.addEventListener("click", () => open(toggle.ariaExpanded === "false"));

/**
 * An adapter that is unloaded while chosen stays chosen. The server then refuses it by name, rather than the base
 * model answering unnoticed.
 * @param {string[]} loaded
 */
function offerAdapters(loaded) {
  const chosen = adapter.value;
  const names = [...new Set(["", ...loaded, chosen])];
  byId("adapter-field", HTMLElement).hidden = names.length === 1;
  if (names.length === adapter.length && names.every((name, i) => name === adapter.options[i].value)) return;
  adapter.replaceChildren(...names.map((name) => element("option", { value: name }, name || "none")));
  adapter.value = chosen;
}

/** @param {import("./status.js").Model} model */
export function offerSettings(model) {
  byId("system-field", HTMLElement).hidden = model.task !== "chat";
  byId("thinking-field", HTMLElement).hidden = !model.reasons;
  offerAdapters(model.adapters);
}

/** @returns {{ system: string, fields: Record<string, unknown> } | null} null, having shown why, if one is invalid */
export function readSettings() {
  if (!form.checkValidity()) {
    open(true);
    form.reportValidity();
    return null;
  }
  /** @type {Record<string, unknown>} */
  const fields = {};
  for (const input of form.querySelectorAll("input")) {
    if (input.value) fields[input.name] = input.valueAsNumber;
  }
  const values = new FormData(form);
  const thinking = values.get("thinking");
  // Templates disagree on the switch's name.
  if (thinking) fields.chat_template_kwargs = { thinking: thinking === "on", enable_thinking: thinking === "on" };
  if (adapter.value) fields.lora_path = adapter.value;
  return { system: String(values.get("system")), fields };
}
