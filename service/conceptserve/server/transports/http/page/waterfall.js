// The sum, as steps from the bias through each term to the logit.

import { button, fitAmounts, h, modelLabelled, note, plain, signed } from "./dom.js";
import { className, conceptTitle, worded } from "./wording.js";

// `open` is the id of the concept whose `details(term)` show, and `toggle(id)` changes it.
// `threshold` is the probability from which the explained label is predicted, if it has one.
export function waterfall(model, explanation, { open, toggle, details, threshold }) {
  const { terms, isRule, isRuleList, isValue } = explanation;
  const [label, against] = [className(model, explanation.label), className(model, explanation.against)];
  const isPath = isRule && !isRuleList;
  const limit = threshold && Math.log(threshold / (1 - threshold));
  const steps = [
    { name: "Starting point", value: "the bias", amount: explanation.bias, kind: "base" },
    ...terms.map((term, rank) => ({ term, ...termWords(model, term, isPath && (rank ? "and" : "if")), amount: term.contribution })),
  ];
  if (explanation.remainder) steps.push({ name: "All other terms", amount: explanation.remainder });
  let total = 0;
  for (const step of steps) [step.from, step.to] = [total, (total += step.amount)];
  const [name, value] = totalName({ isValue, label, against }, threshold);
  steps.push({ name, value, amount: explanation.logit, from: 0, to: explanation.logit, kind: "total" });

  const ends = [0, limit ?? 0, ...steps.map((step) => step.to)];
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  const share = (length) => `${(100 * length) / (high - low || 1)}%`;

  const row = ({ term, name, value, amount, from, to, kind }) => {
    const hasBar = !term?.isUnlisted && !(isRuleList && term?.activation === 0);
    const place = { left: share(Math.min(from, to) - low), width: share(Math.abs(amount)) };
    const cells = [
      h("span.name", {}, h("bdi", {}, name), " ", h("span.value", {}, value), term?.overridden && h("span.tag", {}, "set"), modelLabelled(term)),
      h(
        "span.track",
        { "aria-hidden": true },
        h("span.zero", { style: { left: share(-low) } }),
        threshold && h("span.threshold", { style: { left: share(limit - low) } }),
        kind !== "total" && h("span.link", { style: { left: share(to - low) } }),
        hasBar && h(`span.bar.${kind ?? (amount < 0 ? "against" : "for")}`, { style: place }),
      ),
      !term?.isUnlisted && h("span.amount", {}, signed(amount)),
    ];
    if (!term) return h("li", {}, h(`div.step.${kind ?? "rest"}`, {}, cells));
    const isOpen = open === term.conceptId;
    const step = button(`term ${term.conceptId}`, cells, () => toggle(term.conceptId), ".step");
    step.setAttribute("aria-expanded", isOpen);
    if (term.span) step.dataset.terms = term.conceptId; // links it to its passage
    return h("li", {}, step, isOpen && h("div.details", {}, note(product(term)), details(term)));
  };
  return [
    h(
      "p.legend",
      {},
      h("span", {}, h("i.bar.for"), `${isValue ? "raises" : "for"} ${label}`),
      h("span", {}, h("i.bar.against"), isValue ? "lowers it" : against ? `for ${against}` : "against it"),
      threshold && h("span", {}, h("i.threshold"), `threshold ${signed(limit)}`),
      terms.length > 0 && h("span", {}, "Open a term to see or correct it."),
    ),
    fitAmounts(h(isRuleList ? "ol.waterfall.listed" : "ol.waterfall", {}, steps.map(row))),
  ];
}

// `joint` is the word before a condition of a tree's path.
function termWords(model, term, joint) {
  if (term.isUnlisted) return { name: conceptTitle(model, model.concepts[term.conceptId]), value: "no longer listed" };
  return joint ? { name: `${joint} ${term.conceptName}`, value: `(it is ${term.value})` } : worded(model, term);
}

const product = ({ isUnlisted, activation, relevance, contribution }) =>
  isUnlisted
    ? "It no longer applies, or is now one of the other terms."
    : `${plain(activation)} (activation) × ${plain(relevance)} (relevance) = ${signed(contribution)}`;

function totalName({ isValue, label, against }, threshold) {
  if (isValue) return ["Prediction", label];
  if (threshold) return ["Score", `the log-odds of ${label}`];
  return against ? ["Lead", "the margin"] : ["Score", "the logit"];
}
