// What the model answered: a class, a decision with its threshold, several labels, or a number.

import { h, modelLabelled, note, percent, plain, section, signed } from "./dom.js";

const score = ({ label, probability }) => ({ name: label, value: percent(probability) });

// The answer, and what is worth knowing beside it.
function parts(model, reply) {
  const { label, classes, interval, positive, threshold } = reply;
  if (interval) {
    const range = `${plain(interval.low)} to ${plain(interval.high)}`;
    return [[{ name: label, value: plain(reply.value) }], [{ name: `${Math.round(100 * interval.coverage)}% interval`, value: range }]];
  }
  if (positive) {
    const own = classes.filter((one) => one.label === positive && positive !== label).map(score);
    return [[score(reply)], [...own, { name: `threshold for ${positive}`, value: percent(threshold) }]];
  }
  if (model.task !== "multilabel") return [[score(reply)], classes.slice(1, 4).map(score)];
  const given = classes.filter((one) => reply.labels.includes(one.label)).map(score);
  const others = classes.filter((one) => !reply.labels.includes(one.label)).slice(0, 3);
  const below = (one) => ({ name: one.label, value: `${percent(one.probability)}, below ${percent(thresholdOf(model, one.label))}` });
  return [given.length ? given : [{ name: "No label", value: "" }], others.map(below)];
}

export const thresholdOf = (model, label) => model.thresholds[model.classes.indexOf(label)];

export const inWords = (model, reply) => parts(model, reply)[0].map(({ name, value }) => `${name}, ${value}`).join("; ");

export function verdict(model, reply) {
  const [answers, others] = parts(model, reply);
  const answer = ({ name, value }, rank) => [rank > 0 && ", ", h("span.label", {}, name), " ", h("span.value", {}, value)];
  const other = ({ name, value }) => h("li", {}, name, " ", h("span.value", {}, `(${value})`));
  return [
    reply.unfamiliar &&
      h(
        "p.alert.unfamiliar",
        {},
        h("b", {}, "Unfamiliar input. "),
        "It is unlike what the model was trained on, so the answer and its explanation are unreliable.",
      ),
    h("div.verdict", {}, h("h2", {}, answers.map(answer)), h("ul.rivals", { "aria-label": "Beside the answer" }, others.map(other))),
    reply.warnings.length > 0 && h("ul.warnings", {}, reply.warnings.map((text) => h("li", {}, text))),
  ];
}

export function reasons(reply) {
  const line = (term) =>
    h("li", {}, h("b", {}, term.conceptName), " ", h("span.value", {}, `${term.value} (${signed(term.contribution)})`), modelLabelled(term));
  return (
    reply.reasons.length > 0 &&
    section(
      `Reasons for ${reply.positive}`,
      note("Only what raised its odds, with at most one reason for each column."),
      h("ol.reasons", {}, reply.reasons.map(line)),
    )
  );
}
