// In the chat's place, a form for trying a model that embeds, ranks, classifies or transcribes.
import { bar, byId, element } from "./dom.js";
import { counted, duration } from "./format.js";
import { call, explain } from "./server.js";

/**
 * @typedef {object} Trial
 * @property {string} title
 * @property {string} hint
 * @property {() => Element[]} fields
 * @property {string} action
 * @property {(form: FormData) => Promise<Element[]>} run
 */

const QUERY = "Where is the Eiffel Tower?";
const TEXTS = "Paris has a famous iron tower.\nThe Louvre is a museum in France.\nBread needs time to rise.";

/**
 * @param {string} label
 * @param {string} name
 * @param {string} example
 * @param {number} rows
 */
function textField(label, name, example, rows) {
  return element("label", {}, label, element("textarea", { name, rows: String(rows), required: "" }, example));
}

function queryAndTexts() {
  return [textField("Query", "query", QUERY, 2), textField("Texts, one a line", "texts", TEXTS, 5)];
}

/** @param {FormData} form */
function textsOf(form) {
  return String(form.get("texts")).split(/\r?\n/).filter((line) => line.trim());
}

/**
 * Best first. Scores from 0 to 1 fill their bars that far, and others are spread between the worst and the best.
 * @param {{ text: string, score: number }[]} items
 */
function ranking(items) {
  const scores = items.map((item) => item.score);
  const low = Math.min(0, ...scores), high = Math.max(1, ...scores);
  return items.toSorted((a, b) => b.score - a.score).map(({ text, score }) => {
    const parts = [element("span", {}, text), element("b", {}, score.toFixed(3)), bar((score - low) / (high - low))];
    return element("div", { class: "score" }, ...parts);
  });
}

/**
 * @param {number[]} a
 * @param {number[]} b
 */
function cosine(a, b) {
  return a.reduce((sum, value, i) => sum + value * b[i], 0) / (Math.hypot(...a) * Math.hypot(...b));
}

/** @type {Record<string, Trial>} */
const TRIALS = {
  embedding: {
    title: "Embeddings",
    hint: "This model turns texts into vectors. The score is each text's cosine similarity to the query.",
    fields: queryAndTexts,
    action: "Compare",
    async run(form) {
      const texts = textsOf(form);
      const reply = await call("v1/embeddings", { input: [form.get("query"), ...texts] });
      const [query, ...vectors] = /** @type {{ data: { embedding: number[] }[] }} */ (reply).data;
      return [
        ...ranking(texts.map((text, i) => ({ text, score: cosine(query.embedding, vectors[i].embedding) }))),
        element("p", { class: "quiet" }, `Each vector has ${counted(query.embedding.length, "dimension")}.`),
      ];
    },
  },
  reranking: {
    title: "Reranking",
    hint: "This model scores how well each text answers the query.",
    fields: queryAndTexts,
    action: "Rank",
    async run(form) {
      const reply = await call("v1/rerank", { query: form.get("query"), documents: textsOf(form) });
      const results = /** @type {{ document: string, score: number }[]} */ (reply);
      return ranking(results.map(({ document, score }) => ({ text: document, score })));
    },
  },
  classification: {
    title: "Classification",
    hint: "This model gives a text a score for each of its labels.",
    fields: () => [textField("Text", "text", QUERY, 5)],
    action: "Classify",
    async run(form) {
      const reply = /** @type {{ embedding: number[] }} */ (await call("classify", { text: form.get("text") }));
      return ranking(reply.embedding.map((score, i) => ({ text: `Label ${i}`, score })));
    },
  },
  transcription: {
    title: "Transcription",
    hint: "This model turns speech into text. It reads WAV, FLAC, Ogg and MP3.",
    fields: () => [element("label", {}, "Recording", element("input", { name: "file", type: "file", required: "" }))],
    action: "Transcribe",
    async run(form) {
      const reply = /** @type {{ text: string }} */ (await call("v1/audio/transcriptions", form));
      return [element("p", { class: "text answer" }, reply.text.trim())];
    },
  },
};

/** @param {Trial} trial */
function formFor(trial) {
  const result = element("div", { role: "status" });
  const hint = element("p", { class: "quiet" }, trial.hint);
  const form = element("form", {}, hint, ...trial.fields(), element("button", { class: "primary" }, trial.action));
  let isRunning = false;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isRunning) return;
    isRunning = true;
    const startMs = performance.now();
    result.replaceChildren(element("p", { class: "quiet" }, "Working…"));
    try {
      const shown = await trial.run(new FormData(form));
      const took = `Took ${duration((performance.now() - startMs) / 1000)}`;
      result.replaceChildren(...shown, element("p", { class: "speed" }, took));
    } catch (failure) {
      result.replaceChildren(element("p", { class: "error" }, explain(failure)));
    }
    isRunning = false;
  });
  form.append(result);
  return form;
}

const panel = byId("trial", HTMLElement);

/** @param {import("./status.js").Model} model */
export function offerTrial({ task }) {
  if (panel.dataset.task === task) return;
  panel.dataset.task = task;
  panel.hidden = task === "chat" || task === "completion";
  const trial = TRIALS[task];
  const noText = "This server runs with --skip-tokenizer-init, so it takes token ids and no text.";
  panel.replaceChildren(
    element("header", {}, element("h2", { id: "trial-title" }, trial?.title ?? "Token ids")),
    trial ? formFor(trial) : element("p", { class: "quiet" }, noText),
  );
}
