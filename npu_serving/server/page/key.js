// Asking for an API key.

import { useKey } from "./api.js";
import { byId } from "./dom.js";

let hasTried = false;

/** Resolves once a key has been given. It is kept in no field, URL or storage. */
export function askForKey() {
  const [form, field] = [byId("key-form"), byId("key")];
  byId("key-error").textContent = hasTried ? "The server refused that key." : "";
  form.hidden = false;
  field.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      useKey(field.value.trim());
      form.reset();
      form.hidden = hasTried = true;
      resolve();
    };
  });
}
