// Controls that set a concept, and what the server suggests changing.

import { button, h, modelLabelled, note, options, percent, plain, section } from "./dom.js";
import { columnField, valueOf } from "./entries.js";
import { excerpt } from "./texts.js";
import { className, titleOf, valueInWords } from "./wording.js";

const SLIDER_STEPS = 100;

// `correct` takes a list of { intervention, text }, and replaces any of the same names.
const byValue = (conceptName, value) => ({ intervention: { conceptName, value }, text: String(value) });

// Picks the most readable control available: a named concept, its columns, or an activation.
export function termControl(model, term, reply, correct) {
  const concept = model.concepts[term.conceptId];
  const named = model.namedConcepts.find((one) => one.conceptIds.includes(concept.id));
  if (named) return h("label.control", {}, `Set ${named.name} to`, choice(named, "term", reply, correct));
  const columns = concept.columns.map((index) => model.columns[index]);
  if (columns.length) return columns.map((column) => cellControl(column, correctedRow(reply), correct));
  return model.takesActivations && concept.seen && slider(concept, term, correct);
}

function choice(named, place, reply, correct) {
  const likeliest = reply.suggestions.find((one) => one.conceptName === named.name)?.value;
  const given = reply.corrections.get(named.name)?.intervention.value;
  const select = h(
    "select",
    { "data-key": `${place} ${named.name}`, value: given ?? "" },
    h("option", { value: "", disabled: true }, likeliest ? `${likeliest}?` : "choose"),
    options(named.values),
  );
  select.onchange = () => correct([byValue(named.name, select.value)]);
  return select;
}

// The row that the reply explains.
export function correctedRow({ input, corrections }) {
  const cells = [...corrections].map(([name, { intervention }]) => [name, intervention.value]);
  return { ...input.row, ...Object.fromEntries(cells.filter(([, value]) => value !== undefined)) };
}

function cellControl(column, row, correct) {
  const field = Object.assign(columnField(column), { value: row[column.name] ?? "" });
  field.dataset.key = `cell ${column.name}`;
  const onsubmit = (event) => {
    event.preventDefault();
    if (valueOf(field) !== null) correct([byValue(column.name, valueOf(field))]);
  };
  const apply = h("button", { "data-key": `apply ${column.name}` }, "Apply");
  return h("form.control", { onsubmit }, h("label", {}, `Set ${column.title} to `, field), apply);
}

function slider(concept, term, correct) {
  const [min, max] = [Math.min(concept.seen[0], term.activation), Math.max(concept.seen[1], term.activation)];
  // Whole steps, since in Firefox an arrow key moves a slider by 1 if it has no step.
  const step = (max - min) / SLIDER_STEPS || 1;
  const range = h("input", { type: "range", max: SLIDER_STEPS, value: Math.round((term.activation - min) / step) });
  const chosen = () => Math.min(min + step * range.valueAsNumber, max);
  const reading = (activation) => (range.ariaValueText = plain(concept.offset + concept.gain * activation));
  const shown = h("output", {}, reading(term.activation));
  range.dir = concept.gain < 0 ? "rtl" : "ltr"; // the reading grows to the right
  range.dataset.key = `slider ${concept.id}`;
  range.oninput = () => (shown.value = reading(chosen()));
  range.onchange = () => {
    const intervention = { conceptName: concept.name, activation: chosen() };
    correct([{ intervention, text: `${concept.measure} ${reading(chosen())}` }]);
  };
  return h("label.control", {}, `Set its ${concept.measure}`, range, shown);
}

export function namedConcepts(model, reply, correct) {
  const [first] = reply.suggestions;
  const rows = model.namedConcepts.map((named) => {
    const doubted = named.name === first?.conceptName && first.expectedChange >= 0.005;
    const right = named.accuracy !== undefined && `right ${Math.round(100 * named.accuracy)}% of the time`;
    const mark = modelLabelled(model.concepts[named.conceptIds[0]]);
    const name = h("span", {}, named.name, mark, doubted && h("span.tag", {}, "check first"));
    const field = h("label", {}, name, choice(named, "named", reply, correct), h("span.value", {}, right));
    const { span } = reply.explanation.terms.find((term) => term.span && named.conceptIds.includes(term.conceptId)) ?? {};
    return model.text ? h("div", {}, field, span && excerpt({ text: reply.input.text, span }, 20)) : field;
  });
  return (
    rows.length > 0 &&
    section(
      "What the model sees",
      note("A value with a question mark is the model’s prediction. Correct any that is wrong."),
      h("div.fields.named", {}, rows),
    )
  );
}

export function counterfactual(model, { found, label, probability, changes }, correct) {
  const title = "What would change the answer";
  if (!found) return section(title, note("The search found no small set of changes. One may still exist."));
  const apply = () => correct(changes.map(({ intervention, after }) => ({ intervention, text: valueInWords(model, after) })));
  const line = ({ intervention, before, after }) =>
    h("li", {}, h("b", {}, titleOf(model, intervention.conceptName)), `: from ${valueInWords(model, before)} to ${valueInWords(model, after)}`);
  return section(
    title,
    h("p", {}, "It would be ", h("b", {}, className(model, label)), ` (${percent(probability)}) with:`),
    h("ul.changes", {}, changes.map(line)),
    button("counterfactual", changes.length > 1 ? "Apply these changes" : "Apply this change", apply),
  );
}
