// What the model answered: a class, a decision with its threshold, several labels, or a number.

import { button, h, modelLabelled, note, percent, plain, section, signed } from "./dom.js";
import { className, inPageTerms, titleOf, worded } from "./wording.js";

// The answer, and what is worth knowing beside it.
function parts(model, reply) {
  const { label, classes, interval, positive, threshold } = reply;
  const score = (one) => ({ word: model.classWord, name: one.label, value: percent(one.probability) });
  if (interval) {
    const range = `${plain(interval.low)} to ${plain(interval.high)}`;
    return [[{ name: label, value: plain(reply.value) }], [{ name: `${Math.round(100 * interval.coverage)}% interval`, value: range }]];
  }
  if (positive) {
    const own = classes.filter((one) => one.label === positive && positive !== label).map(score);
    return [[score(reply)], [...own, { name: `threshold for ${className(model, positive)}`, value: percent(threshold) }]];
  }
  if (model.task !== "multilabel") return [[score(reply)], classes.slice(1, 4).map(score)];
  const given = classes.filter((one) => reply.labels.includes(one.label)).map(score);
  const others = classes.filter((one) => !reply.labels.includes(one.label)).slice(0, 3);
  const below = (one) => ({ ...score(one), value: `${percent(one.probability)}, below ${percent(thresholdOf(model, one.label))}` });
  return [given.length ? given : [{ name: "No label", value: "" }], others.map(below)];
}

export const thresholdOf = (model, label) => model.thresholds[model.classes.indexOf(label)];

export const inWords = (model, reply) =>
  parts(model, reply)[0].map(({ word = "", name, value }) => `${word} ${name}, ${value}`.trim()).join("; ") + (reply.original ? ", corrected" : "");

// The answer with everything that qualifies it, which are pinned in view together.
// `undo(name)` takes back one correction, or without a name all of them.
export const summary = (model, reply, undo) => [
  verdict(model, reply),
  reply.original && corrected(model, reply, undo),
  reply.unfamiliar &&
    h(
      "p.alert.unfamiliar",
      {},
      h("b", {}, "Unfamiliar input. "),
      "It is far from most of the training data, so don’t rely on the answer. About 5% of ordinary inputs get this warning too.",
    ),
  reply.warnings.length > 0 && h("ul.warnings", {}, reply.warnings.map((text) => h("li", {}, inPageTerms(model, text, reply.input)))),
];

function verdict(model, reply) {
  const [answers, others] = parts(model, reply);
  const answer = ({ word, name, value }, rank) => [
    rank > 0 && (word ? "; " : ", "),
    word && `${word} `,
    h("span.label", {}, name),
    word ? ", " : " ",
    h("span.value", {}, value),
  ];
  const other = ({ word, name, value }) => h("li", {}, word && `${word} `, name, " ", h("span.value", {}, `(${value})`));
  return h(
    "div.verdict",
    {},
    h("h2", {}, answers.map(answer), reply.original && [" ", h("span.tag", {}, "corrected")]),
    h("ul.rivals", { "aria-label": "Beside the answer" }, others.map(other)),
  );
}

function corrected(model, { original, corrections, interval }, undo) {
  const chips = [...corrections].map(([name, { text }]) => {
    const words = `${titleOf(model, name)}: ${text}`;
    return Object.assign(button(`undo ${name}`, `${words} ✕`, () => undo(name), ".chip"), { ariaLabel: `Undo ${words}` });
  });
  const size = interval ? plain(original.logit) : percent(original.probability);
  return h(
    "div.corrected",
    {},
    h("p", {}, "Without your corrections: ", h("b", {}, className(model, original.label)), `${model.classWord && ","} ${size}`),
    button("undo", "Undo all", () => undo()),
    h("div.chips", {}, chips.toReversed()),
  );
}

export function reasons(model, reply) {
  const line = (term) => {
    const { name, value } = worded(model, term);
    return h("li", {}, h("b", {}, name), " ", h("span.value", {}, `${value} (${signed(term.contribution)})`), modelLabelled(term));
  };
  return (
    reply.reasons.length > 0 &&
    section(
      `Reasons for ${className(model, reply.positive)}`,
      note("Only what raised its odds, with at most one reason for each column."),
      h("ol.reasons", {}, reply.reasons.map(line)),
    )
  );
}
