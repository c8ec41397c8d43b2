// The top of the page: the model picker, the links, and the open model's facts.

import { cardPath, readCard, token } from "./api.js";
import { $, fill, h, options, percent, plain } from "./dom.js";
import { showProblem } from "./news.js";
import { className } from "./wording.js";

export const link = (model, view) => `#${new URLSearchParams({ model, ...(view === "concepts" && { view }) })}`;

// It is called at every check, so it leaves the picker alone unless that is wrong. It may be open.
export function showHeader(models, listed, view) {
  const [picker, names] = [$("#model"), models.map((one) => one.name)];
  document.title = `${listed.name} · conceptserve`;
  $(".picker").hidden = $("nav").hidden = false;
  if (String([...picker.options].map((one) => one.value)) !== String(names)) fill(picker, options(names));
  if (picker.value !== listed.name) picker.value = listed.name;
  picker.onchange = () => (location.hash = link(picker.value));
  for (const one of ["try", "concepts"]) {
    Object.assign($(`#to-${one}`), { href: link(listed.name, one), ariaCurrent: one === view ? "page" : null });
  }
  Object.assign($("#to-card"), { hidden: !listed.hasCard, href: cardPath(listed), onclick: (event) => saveCard(event, listed) });
}

// A link can't carry a token, so the card is then fetched here and saved.
async function saveCard(event, listed) {
  if (!token()) return;
  event.preventDefault();
  try {
    const href = URL.createObjectURL(new Blob([await readCard(listed)], { type: "application/octet-stream" }));
    h("a", { href, download: `${listed.name}-card-${listed.version}.html` }).click();
  } catch (error) {
    showProblem(error.message);
  }
}

// How each task is described, and the score that it is judged by.
const TASKS = {
  classification: [({ classes }) => `${classes.length} classes`, "accuracy", (score) => `${(100 * score).toFixed(1)}% right`],
  decision: [(model) => `predicts ${className(model, model.positive)} from a probability of ${percent(model.thresholds[0])}`, "auc", (score) => `AUC ${score.toFixed(3)}`],
  multilabel: [({ classes }) => `${classes.length} labels`, "auc", (score) => `mean AUC ${score.toFixed(3)}`],
  regression: [({ classes }) => `predicts ${classes[0]}`, "rmse", (score) => `RMSE ${plain(score)}`],
};
const SPLITS = { test: "test data", cv: "cross-validation folds", val: "validation data" };

export function showFacts(model, hasCard) {
  const text = model ? facts(model, hasCard) : "";
  if ($("#facts").textContent !== text) $("#facts").textContent = text;
}

function facts(model, hasCard) {
  const { family, version, concepts, metrics } = model;
  const [describe, key, format] = TASKS[model.positive ? "decision" : model.task];
  const split = Object.keys(SPLITS).find((name) => `${name}_${key}` in metrics);
  return [
    `${family}, version ${version}`,
    describe(model),
    `${concepts.length} concepts`,
    split && `${format(metrics[`${split}_${key}`])} on ${SPLITS[split]}`,
    !hasCard && "no model card yet",
  ].filter(Boolean).join(" · ");
}
