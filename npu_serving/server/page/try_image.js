// Trying a model with an image file.

import { send } from "./answer.js";
import { byId, offer } from "./dom.js";

const PREVIEW_SIDE = 180;

const [chooser, preview, encoding] = ["image", "preview", "image-encoding"].map(byId);

chooser.onchange = async () => {
  preview.hidden = true;
  // A file that the browser cannot decode may still suit a model that takes its bytes.
  const image = chooser.files[0] && (await createImageBitmap(chooser.files[0]).catch(() => null));
  if (!image) return;
  const scale = PREVIEW_SIDE / Math.max(image.width, image.height);
  [preview.width, preview.height] = [image.width * scale, image.height * scale].map(Math.ceil);
  preview.getContext("2d").drawImage(image, 0, 0, preview.width, preview.height);
  preview.hidden = false;
};

export function setUpImage({ path, encodings, needsKey = false }) {
  offer(encoding, Object.keys(encodings).map((name) => [name, name]));
  encoding.selectedIndex = 0;
  byId("image-key-label").hidden = !needsKey;
  byId("image-form").onsubmit = (event) => {
    event.preventDefault();
    send(path, () => encodings[encoding.value](chooser.files[0], byId("image-key").value));
  };
}
