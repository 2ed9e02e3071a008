// The settings of a conversation, and the question for the key.

import { SAMPLING, readSettings } from "./conversation.js";
import { button, field, form, h, openDialog } from "./dom.js";

const UNSET = { max_tokens: "No limit", seed: "Random" };

/** `onChange` gets the new settings after each valid change. Only what the user has typed is among them. */
export function editSettings(transport, model, settings, onChange) {
  const system = h("textarea", { rows: 4, dir: "auto", placeholder: "How should the model behave?" }, settings.system);
  const sampling = { ...settings.sampling };
  const numbers = Object.entries(SAMPLING).map(([name, [, min, max, step]]) => {
    const input = h("input", { type: "number", name, min, max, step });
    input.oninput = () => (sampling[name] = input.valueAsNumber);
    input.onblur = () => input.value === "" && showValues();
    return input;
  });
  const choices = Object.entries({ "": "Up to the model", true: "On", false: "Off" });
  const thinking = h("select", {}, choices.map(([value, label]) => h("option", { value }, label)));
  thinking.value = settings.thinking ?? "";
  const probabilities = h("input", { type: "checkbox", role: "switch", checked: settings.probabilities });
  let defaults = model?.sampling;

  function showValues() {
    for (const input of numbers) {
      const { name } = input;
      const own = defaults?.[name] == null ? "" : Number(defaults[name].toPrecision(6));
      input.placeholder = own === "" ? (UNSET[name] ?? "The model’s") : own;
      input.value = Number.isFinite(sampling[name]) ? sampling[name] : own;
    }
    markChanged();
  }
  function markChanged() {
    for (const input of numbers) input.classList.toggle("changed", Number.isFinite(sampling[input.name]));
  }
  function report() {
    markChanged();
    const switches = { thinking: JSON.parse(thinking.value || "null"), probabilities: probabilities.checked };
    onChange(readSettings({ system: system.value, sampling, ...switches }));
  }
  function reset() {
    for (const name of Object.keys(sampling)) delete sampling[name];
    thinking.value = "";
    showValues();
    report();
  }

  const content = form(
    () => dialog.close(),
    field("System prompt", system),
    h(
      "div",
      { class: "fields" },
      numbers.map((input) => field(SAMPLING[input.name][0], input)),
      (model?.canThink !== false || thinking.value) && field("Thinking", thinking),
    ),
    transport.givesLogprobs && h("label", { class: "check" }, probabilities, "Show each token’s probability"),
    h("p", { class: "hint" }, "For this conversation and new ones. Grey values are the model’s own."),
    h("footer", {}, button("Reset the sampling", reset), h("button", { class: "primary" }, "Done")),
  );
  content.addEventListener("input", report);
  showValues();
  if (model && !defaults) transport.samplingOf?.(model.id).then((found) => ((defaults = found), showValues()), () => {});
  const dialog = openDialog("Settings", content);
}

/** Stays open until the server takes the key, or the user gives up. */
export function askForKey(transport, onChange) {
  if (document.querySelector("dialog[open] .key")) return;
  const input = h("input", { class: "key", type: "password", required: true, pattern: ".*\\S.*", autofocus: true, autocomplete: "off" });
  const remember = h("input", { type: "checkbox" });
  const complaint = h("p", { class: "complaint", role: "alert" });

  async function attempt() {
    try {
      await transport.setKey(input.value.trim(), remember.checked);
    } catch (error) {
      complaint.textContent = error.needsKey ? "The server does not accept that key." : error.message;
      return input.select();
    }
    dialog.close();
    onChange();
  }
  async function forget() {
    await transport.setKey("", false);
    dialog.close();
    onChange();
  }

  const dialog = openDialog(
    "API key",
    form(
      attempt,
      h("p", { class: "hint" }, "This server needs a key. Whoever started it can give you one."),
      field("Key", input),
      h("label", { class: "check" }, remember, "Remember it in this browser"),
      complaint,
      h("footer", {}, transport.hasKey() && button("Forget the key", forget), h("button", { class: "primary" }, "Connect")),
    ),
  );
}
