// The settings of a conversation, and the question for the key.

import { SAMPLING, readSettings } from "./conversation.js";
import { button, h, openDialog } from "./dom.js";

function field(label, control) {
  return h("label", { class: "field" }, h("span", {}, label), control);
}

function form(onSubmit, ...content) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return h("form", { onsubmit }, ...content);
}

/** `onChange` gets the new settings after each valid change. */
export function editSettings(settings, onChange) {
  const system = h("textarea", { rows: 4, dir: "auto", placeholder: "How should the model behave?" }, settings.system);
  const numbers = Object.entries(SAMPLING).map(([name, [, min, max, step]]) =>
    h("input", { type: "number", name, min, max, step, placeholder: "Default", value: settings.sampling[name] }),
  );
  const choices = Object.entries({ "": "Default", true: "On", false: "Off" });
  const thinking = h("select", {}, choices.map(([value, label]) => h("option", { value }, label)));
  thinking.value = settings.thinking ?? "";

  function report() {
    const sampling = Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber]));
    onChange(readSettings({ system: system.value, sampling, thinking: JSON.parse(thinking.value || "null") }));
  }
  function reset() {
    for (const control of [...numbers, thinking]) control.value = "";
    report();
  }

  const content = form(
    () => dialog.close(),
    field("System prompt", system),
    h(
      "div",
      { class: "fields" },
      numbers.map((input) => field(SAMPLING[input.name][0], input)),
      field("Thinking", thinking),
    ),
    h("p", { class: "hint" }, "For this conversation and new ones. The defaults are the model’s own."),
    h("footer", {}, button("Reset the sampling", reset), h("button", { class: "primary" }, "Done")),
  );
  content.addEventListener("input", report);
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
