// The dialog for the system prompt and for sampling.

import { element, fill, find } from "../dom.js";
import { onPreferences, prefer, preferences } from "../preferences.js";
import { session } from "../session.js";

const FIELDS = [
  { name: "temperature", label: "Temperature", min: "0", max: "5", step: "any" },
  { name: "top_p", label: "Top p", min: "0", max: "1", step: "any" },
  { name: "top_k", label: "Top k", min: "0", step: "1" },
  { name: "min_p", label: "Min p", min: "0", max: "1", step: "any" },
  { name: "presence_penalty", label: "Presence penalty", min: "-2", max: "2", step: "any" },
  { name: "repeat_penalty", label: "Repeat penalty", min: "0.01", max: "5", step: "any" },
  { name: "max_tokens", label: "Most tokens", min: "1", step: "1" },
  { name: "seed", label: "Seed", min: "0", step: "1" },
];

export function startSettings() {
  const dialog = find("settings-dialog", HTMLDialogElement);
  const system = find("system", HTMLTextAreaElement);
  const fields = FIELDS.map(({ label, ...rules }) => ({
    label,
    input: element("input", { type: "number", ...rules }),
  }));
  fill(find("sampling"), ...fields.map(({ label, input }) => element("label", "field", label, input)));

  /** @type {Map<HTMLInputElement | HTMLTextAreaElement, string>} What each field held before the user touched it. */
  const initial = new Map();
  const isEdited = (/** @type {HTMLInputElement | HTMLTextAreaElement} */ field) =>
    initial.has(field) && field.value !== initial.get(field);
  /**
   * @param {HTMLInputElement | HTMLTextAreaElement} field
   * @param {string} value
   */
  const showUnlessEdited = (field, value) => {
    if (isEdited(field)) return;
    field.value = value;
    initial.set(field, field.value);
  };
  const showPreferences = () => {
    showUnlessEdited(system, preferences.system);
    for (const { input } of fields) showUnlessEdited(input, String(preferences.sampling[input.name] ?? ""));
  };
  onPreferences(showPreferences);

  find("open-settings").onclick = () => {
    initial.clear();
    showPreferences();
    for (const { input } of fields) {
      // The defaults are single-precision numbers.
      input.placeholder = session.abilities.defaults[input.name]?.toFixed(3).replace(/\.?0+$/, "") ?? "";
    }
    dialog.showModal();
  };
  find("close-settings").onclick = () => dialog.close();
  find("settings-form").onsubmit = (event) => {
    event.preventDefault();
    dialog.close();
    const sampling = { ...preferences.sampling };
    for (const { input } of fields.filter(({ input }) => isEdited(input))) {
      if (input.value) sampling[input.name] = input.valueAsNumber;
      else delete sampling[input.name];
    }
    prefer(isEdited(system) ? { sampling, system: system.value.trim() } : { sampling });
  };
}
