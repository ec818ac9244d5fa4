// The images that go with a prompt, picked or pasted. The page shows their names, and never decodes one.

import { byId, html } from "./elements.js";

const MAX_BYTES = 11 * 2 ** 20; // in base64, about all that a request's body may hold

let files = [];

export const hasImages = () => files.length > 0;

export const clearImages = () => show([]);

export function setUpImages(complain) {
  const add = (added) => {
    const all = [...files, ...added];
    if (all.reduce((sum, file) => sum + file.size, 0) <= MAX_BYTES) show(all);
    else complain(`The images would be over ${MAX_BYTES / 2 ** 20} MiB in all. Add fewer or smaller ones.`);
  };
  byId("attach").addEventListener("click", () => byId("files").click());
  byId("files").addEventListener("change", ({ target }) => {
    add(target.files);
    target.value = ""; // or the same file could not be picked again
  });
  byId("prompt").addEventListener("paste", ({ clipboardData }) => {
    add([...clipboardData.files].filter((file) => file.type.startsWith("image/")));
  });
}

export function imageParts() {
  return Promise.all(files.map(async (file) => ({ type: "image_url", image_url: { url: await dataUrl(file) } })));
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error(`${file.name} cannot be read. Add it again.`)));
    reader.readAsDataURL(file);
  });
}

function show(chosen) {
  files = chosen;
  const buttons = files.map((file) => {
    const button = html("button", { type: "button", "aria-label": `Remove ${file.name}` }, `× ${file.name}`);
    button.addEventListener("click", () => {
      show(files.filter((other) => other !== file));
      byId("attach").focus();
    });
    return button;
  });
  byId("attached").replaceChildren(...buttons);
  byId("attached").hidden = !hasImages();
}
