// The panel where an input is chosen: a photo, a text, a form of the table's columns, or a sample.

import { button, fill, h, note, options, section } from "./dom.js";
import { view } from "./pictures.js";
import { characterCount, excerpt } from "./texts.js";

// `choose` is given an Input, as the server takes it. A dropped image also has its `file`.
export function inputPanel(model, choose) {
  const entry = model.image ? photoEntry(choose) : model.text ? textEntry(model.text, choose) : rowEntry(model.columns, choose);
  const samples = model.samples.map((sample, index) => {
    const name = sample.label || `Sample ${index + 1}`;
    const face = sample.input.image ? view(sample.input, name) : sample.input.text ? excerpt(sample.input) : name;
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
      h("h2", {}, entry.title),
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
    const reader = new FileReader();
    reader.onload = () => take({ image: reader.result.split(",")[1] ?? "", file }, true);
    reader.readAsDataURL(file);
  };
  const accept = "image/*,.heic,.heif,.tif,.tiff,.dcm,.dicom,application/dicom";
  return { title: "A picture", element: fileTarget(accept, read, preview, "Choose a file", ", or drop or paste one"), take };
}

// `read` is given each file that is chosen, or dropped or pasted anywhere on the page.
function fileTarget(accept, read, preview, action, otherwise) {
  const chooser = h("input.unseen", { type: "file", accept });
  chooser.onchange = () => {
    if (chooser.files.length) read(chooser.files[0]);
    chooser.value = ""; // or choosing the same file again would do nothing
  };
  const element = h("label.drop", {}, chooser, preview, h("span", {}, h("u", {}, action), otherwise));
  // Accept drops anywhere, or the browser would navigate to a file dropped outside the target.
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = document.onpaste = (event) => {
    const { files: [file], types } = event.dataTransfer ?? event.clipboardData;
    // A word processor copies a picture of the words along with them.
    const isTyping = event.type === "paste" && event.target.matches("textarea") && types.includes("text/plain");
    if (!file || isTyping) return;
    event.preventDefault();
    if (element.isConnected) read(file);
  };
  return element;
}

function textEntry({ maxCharacters }, choose) {
  const box = h("textarea", { rows: 6, dir: "auto", "aria-label": "Text to explain" });
  const [count, problem] = [h("span"), h("div")];
  const limit = maxCharacters.toLocaleString("en");
  // A box changes every line end to "\n", so a file or a sample is sent as it came until it is edited.
  let text = "";
  const set = (changed) => {
    const length = characterCount((text = changed));
    count.textContent = `${length.toLocaleString("en")} of ${limit} characters`;
    count.className = length > maxCharacters ? "over" : "";
    fill(problem);
  };
  const take = (input, byUser) => {
    set((box.value = input.text));
    choose(input, byUser);
  };
  const refuse = (message) => fill(problem, h("p.alert", { role: "alert" }, message));
  const read = async (file) => {
    if (file.size > 4 * (maxCharacters + 1)) { // UTF-8 takes up to four bytes for a character
      return refuse(`${file.name} has ${file.size.toLocaleString("en")} bytes; expected at most ${limit} characters. Divide it into shorter texts.`);
    }
    try {
      take({ text: new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()) }, true);
    } catch {
      refuse(`${file.name} can’t be read as UTF-8 text. Save it as plain text in UTF-8, or paste its words.`);
    }
  };
  const element = h(
    "form",
    {},
    box,
    h("p.note.heading", {}, count, h("span", {}, "Ctrl+Enter sends")),
    h("button.main", { type: "submit" }, "Explain"),
    fileTarget(".txt,text/plain", read, null, "Choose a .txt file", ", or drop one"),
    problem,
  );
  box.oninput = () => set(box.value);
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    element.requestSubmit();
  };
  element.onsubmit = (event) => {
    event.preventDefault();
    fill(problem);
    choose({ text }, true);
  };
  set("");
  return { title: "A text", element, take };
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
  return { title: "A row", element, take };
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
