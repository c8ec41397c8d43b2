// The panel where an input is chosen or a sample is taken. The input is kept until it is cleared.

import { button, fill, h, note, section } from "./dom.js";
import { photoEntry, rowEntry, textEntry } from "./entries.js";
import { view } from "./pictures.js";
import { forget, store, stored } from "./storage.js";
import { excerpt } from "./texts.js";
import { className } from "./wording.js";

const SOURCES = {
  "held out": "From validation data",
  training: "Seen in training",
  "made up": "Made up, since this model keeps no examples",
};

export function inputPanel(model, answer) {
  const [kind, makeEntry] = model.image ? ["image", photoEntry] : model.text ? ["text", textEntry] : ["row", rowEntry];
  const [key, tooLarge] = [`${kind} for ${model.name}`, h("div")];
  const keep = (input, isSent) => {
    const willLast = store(key, { input, isSent });
    fill(tooLarge, !willLast && note("The browser has no room to keep this through a reload."));
  };
  const choose = (input, isDone) => {
    keep(input, true);
    answer.explain(input, isDone);
  };
  const entry = makeEntry(model, { choose, draft: keep });
  const clear = () => {
    forget(key);
    fill(tooLarge);
    entry.show();
    answer.clear();
  };

  const { input, isSent = true } = stored(key) ?? model.samples[0] ?? {};
  const first = entry.show(input);
  if (input && isSent) answer.explain(first, false);
  return h(
    "div.panel.input",
    {},
    h("div.heading", {}, h("h2", {}, entry.title), button("clear", "Clear", clear)),
    entry.element,
    tooLarge,
    model.samples.length > 0 && section("Or take a sample", samples(model, (one) => choose(entry.show(one), true))),
  );
}

function samples(model, take) {
  const pick = ({ input, label, source }) => {
    const index = model.samples.findIndex((one) => one.input === input);
    const name = className(model, label) || `Sample ${index + 1}`;
    const face = input.image ? view(input, name) : input.text ? excerpt(input) : name;
    return Object.assign(button(`sample ${index}`, face, () => take(input), ".sample"), { title: `${name} (${source})` });
  };
  const showsNumber = (source) => source === "training" && model.task === "regression" && model.table;
  return [...new Set(model.samples.map((one) => one.source))].map((source) => [
    note(SOURCES[source], showsNumber(source) && `, with their ${model.classes[0]}`),
    h("div.samples", {}, model.samples.filter((one) => one.source === source).map(pick)),
  ]);
}
