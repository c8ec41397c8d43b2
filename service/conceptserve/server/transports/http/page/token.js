// Asking for the server's token.

import { setToken } from "./api.js";
import { h, note } from "./dom.js";

export function tokenForm(proceed) {
  const field = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(field.value.trim());
    field.select(); // if it is refused, typing replaces it
    proceed();
  };
  return h(
    "form.panel.token",
    { onsubmit },
    h("h2", {}, "This server needs a token"),
    note("It is kept until you close this tab."),
    h("label.control", {}, "Token", field),
    h("button.main", {}, "Continue"),
  );
}
