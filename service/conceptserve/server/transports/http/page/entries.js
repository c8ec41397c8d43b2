// Where an input is entered: a place for a photo, a box for a text, or a form of a table's columns.
//
// An entry calls `choose` with an Input, as the server takes it, and whether the user is done. It
// calls `draft` with one that is not to be sent yet, and whether it will be after a pause. Its
// `show(input)` fills it in, or empties it, and returns what to send.

import { fill, h, options } from "./dom.js";
import { bytesOf, enlargeable } from "./pictures.js";
import { characterCount } from "./texts.js";

// A user's own file also has its `name`, and a `preview`, so it is drawn as the server reads it.
export function photoEntry(model, { choose }) {
  const place = h("span.preview");
  const show = (input) => {
    const own = input?.name ? { ...input, preview: () => model.preview(bytesOf(input)) } : input;
    fill(place, own && enlargeable(own, "The picture being explained"));
    return own;
  };
  const read = (file) => {
    const reader = new FileReader();
    reader.onload = () => choose(show({ image: reader.result.split(",")[1] ?? "", name: file.name || "The file" }), true);
    reader.readAsDataURL(file);
  };
  const accept = "image/*,.heic,.heif,.tif,.tiff,.dcm,.dicom,application/dicom";
  return { title: "A picture", element: fileTarget(accept, read, place, "Choose a file", ", or drop or paste one"), show };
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

export function textEntry({ text: { maxCharacters } }, { choose, draft }) {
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
    return { text };
  };
  const show = (input) => set((box.value = input?.text ?? ""));
  const refuse = (message) => fill(problem, h("p.alert", { role: "alert" }, message));
  const read = async (file) => {
    if (file.size > 4 * (maxCharacters + 1)) { // UTF-8 takes up to four bytes for a character
      return refuse(`${file.name} has ${file.size.toLocaleString("en")} bytes; expected at most ${limit} characters. Divide it into shorter texts.`);
    }
    try {
      choose(show({ text: new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()) }), true);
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
  box.oninput = () => draft(set(box.value), false);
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
  return { title: "A text", element, show };
}

export function rowEntry({ columns }, { choose, draft }) {
  const fields = columns.map((column) => columnField(column, "unknown"));
  const entered = () => ({ row: Object.fromEntries(fields.map((field, index) => [columns[index].name, valueOf(field)])) });
  const element = h(
    "form",
    {},
    h("div.fields", {}, fields.map((field, index) => h("label", {}, columns[index].title, field))),
    h("button.main", { type: "submit" }, "Explain"),
  );
  // Submit while typing. Submitting on blur would redraw the answer in the middle of a click.
  let pause;
  element.oninput = () => {
    draft(entered(), element.checkValidity());
    clearTimeout(pause);
    pause = setTimeout(() => element.checkValidity() && choose(entered(), false), 250);
  };
  element.onchange = () => element.reportValidity();
  element.onsubmit = (event) => {
    event.preventDefault();
    clearTimeout(pause);
    choose(entered(), true);
  };
  const show = (input) => {
    clearTimeout(pause);
    fields.forEach((field, index) => (field.value = input?.row[columns[index].name] ?? ""));
    return entered();
  };
  return { title: "A row", element, show };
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
