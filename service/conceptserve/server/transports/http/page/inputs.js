// The panel where an input is chosen: a photo, a form of the table's columns, or a sample.

import { button, fill, h, note, options, section } from "./dom.js";
import { view } from "./pictures.js";

// `choose` is given an Input, as the server takes it. A dropped image also has its `file`.
export function inputPanel(model, choose) {
  const entry = model.image ? photoEntry(choose) : rowEntry(model.columns, choose);
  const samples = model.samples.map((sample, index) => {
    const name = sample.label || `Sample ${index + 1}`;
    const face = sample.input.image ? view(sample.input, name) : name;
    const pick = button(`sample ${index}`, face, () => entry.take(sample.input, true), ".sample");
    pick.title = `${name} (${sample.source})`;
    return { pick, source: sample.source };
  });
  const groups = [...new Set(samples.map((sample) => sample.source))].map((source) => [
    note(SOURCES[source]),
    h("div.samples", {}, samples.filter((s) => s.source === source).map((s) => s.pick)),
  ]);
  return {
    element: h(
      "div.panel.input",
      {},
      h("h2", {}, model.image ? "A picture" : "A row"),
      entry.element,
      groups.length > 0 && section("Or take a sample", groups),
    ),
    take: entry.take,
  };
}

const SOURCES = {
  "held out": "From validation data",
  training: "Seen in training",
  "made up": "Made up, since this model keeps no examples",
};

function photoEntry(choose) {
  const preview = h("span.preview");
  const take = (input, byUser) => {
    fill(preview, view(input, "The picture being explained"));
    choose(input, byUser);
  };
  const read = (file) => {
    if (!file) return;
    const reader = new FileReader();
    reader.onload = () => take({ image: reader.result.split(",")[1] ?? "", file }, true);
    reader.readAsDataURL(file);
  };
  const accept = "image/*,.heic,.heif,.tif,.tiff,.dcm,.dicom,application/dicom";
  const chooser = h("input.unseen", { type: "file", accept });
  chooser.onchange = () => {
    read(chooser.files[0]);
    chooser.value = ""; // or choosing the same file again would do nothing
  };
  const words = h("span", {}, h("u", {}, "Choose a file"), ", or drop or paste one");
  const element = h("label.drop", {}, chooser, preview, words);
  // Accept drops anywhere, or the browser would navigate to a file dropped outside the target.
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = document.onpaste = (event) => {
    const [file] = (event.dataTransfer ?? event.clipboardData).files;
    if (file) event.preventDefault();
    if (element.isConnected) read(file);
  };
  return { element, take };
}

function rowEntry(columns, choose) {
  const fields = columns.map((column) => columnField(column, "unknown"));
  const submit = (byUser) => {
    clearTimeout(pause);
    const cells = fields.map((field, index) => [columns[index].name, valueOf(field)]);
    choose({ row: Object.fromEntries(cells) }, byUser);
  };
  const element = h(
    "form",
    {},
    h("div.fields", {}, fields.map((field, i) => h("label", {}, columns[i].name, field))),
    h("button.main", { type: "submit" }, "Explain"),
  );
  // Submit while typing. Submitting on blur would redraw the answer in the middle of a click.
  let pause;
  element.oninput = () => {
    clearTimeout(pause);
    pause = setTimeout(() => element.checkValidity() && submit(false), 250);
  };
  element.onchange = () => element.reportValidity();
  element.onsubmit = (event) => {
    event.preventDefault();
    submit(true);
  };
  const take = (input, byUser) => {
    fields.forEach((field, index) => (field.value = input.row[columns[index].name] ?? ""));
    submit(byUser);
  };
  return { element, take };
}

// With `blank`, it may be left empty, which the model takes as a missing value.
export function columnField(column, blank) {
  if (column.categories.length) {
    return h("select", {}, blank && h("option", { value: "" }, blank), options(column.categories));
  }
  const placeholder = column.range.join(" to ");
  const title = placeholder && `In training: ${placeholder}`;
  const type = typeof column.range[0] === "string" ? "text" : "number";
  return h("input", { type, step: "any", placeholder, title, required: !blank });
}

export function valueOf(field) {
  if (field.value === "") return null;
  return field.type === "number" ? field.valueAsNumber : field.value;
}
