// One reply as it streams in: its reasoning, its text and its speed.
import { element } from "./dom.js";
import { amount, counted, duration, joined } from "./format.js";

/**
 * @typedef {object} Chunk
 * @property {{ text?: string, delta?: Delta, finish_reason: string | null }[]} choices
 * @property {{ completion_tokens: number } | null} usage
 */

/** @typedef {{ content?: string | null, reasoning_content?: string | null }} Delta */

/** @type {Record<string, string>} */
const ENDINGS = { length: "reached the limit", abort: "aborted by the server", stopped: "stopped" };

export class Reply {
  #reasoning = document.createTextNode("");
  #answer = document.createTextNode("");
  #thoughts = element(
    "details",
    { open: "", hidden: "" },
    element("summary", {}, "Reasoning"),
    element("div", { class: "text reasoning" }, this.#reasoning),
  );
  #failure = element("p", { class: "error" });
  #speed = element("p", { class: "speed" });
  element = element(
    "article",
    { class: "reply", "aria-busy": "true" },
    this.#thoughts,
    element("div", { class: "text answer" }, this.#answer),
    this.#failure,
    this.#speed,
  );

  #sentMs = performance.now();
  /** @type {{ ms: number, tokens: number } | null} */
  #first = null;
  #latest = { ms: 0, tokens: 0 };
  #ending = "";
  #adapter;

  /** @param {string} adapter its name, or "" */
  constructor(adapter) {
    this.#adapter = adapter;
  }

  get text() {
    return this.#answer.data;
  }

  /** @param {Chunk} chunk */
  add({ choices: [choice], usage }) {
    this.#reasoning.appendData(choice?.delta?.reasoning_content ?? "");
    this.#answer.appendData(choice?.text ?? choice?.delta?.content ?? "");
    this.#thoughts.hidden = !this.#reasoning.length;
    this.#ending = choice?.finish_reason ?? this.#ending;
    if (usage && usage.completion_tokens > this.#latest.tokens) {
      this.#latest = { ms: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#latest;
    }
    this.#showSpeed();
  }

  stop() {
    this.#ending = "stopped";
    this.#showSpeed();
  }

  /** @param {string} message */
  fail(message) {
    this.#failure.textContent = message;
  }

  end() {
    this.element.ariaBusy = "false";
  }

  #showSpeed() {
    const first = this.#first, latest = this.#latest;
    this.#speed.textContent = joined(
      counted(latest.tokens, "token"),
      first && latest.ms > first.ms &&
        `${amount(1000 * (latest.tokens - first.tokens) / (latest.ms - first.ms))} tokens/s`,
      first && `first after ${duration((first.ms - this.#sentMs) / 1000)}`,
      this.#adapter && `adapter ${this.#adapter}`,
      ENDINGS[this.#ending],
    );
  }
}
