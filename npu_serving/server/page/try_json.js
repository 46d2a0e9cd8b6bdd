// Trying a model with a request written as JSON.

import { send } from "./answer.js";
import { byId } from "./dom.js";
import { laidOut } from "./json_text.js";

export function setUpJson({ path, example, hint = "", prepare = (text) => text }) {
  const [form, field] = [byId("json-form"), byId("json")];
  field.value = laidOut(JSON.stringify(example));
  byId("json-path").textContent = `POST /${path}`;
  byId("json-hint").textContent = hint;
  field.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    send(path, () => ({ body: prepare(field.value) }));
  };
}
