// Making and changing elements. Text only ever becomes text nodes.

/** Properties that start with "on" are listeners, and the rest are attributes. */
export function h(tag, properties = {}, ...children) {
  return fill(document.createElement(tag), properties, children);
}

export function svg(tag, properties = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
}

function fill(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/** Makes `parent` hold exactly `nodes`, and moves none that is in place, so that focus stays. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let at = parent.firstChild;
  for (const node of nodes) {
    if (node === at) at = at.nextSibling;
    else parent.insertBefore(node, at);
  }
}

const ICONS = {
  attach: "M19.5 11.5l-7.3 7.3a4.9 4.9 0 0 1-7-7l7.8-7.7a3.3 3.3 0 0 1 4.7 4.7L10 16.5a1.7 1.7 0 0 1-2.4-2.4l7-7",
  check: "M5 12.5l4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2zM5.5 15A1.5 1.5 0 0 1 4 13.5V6a2 2 0 0 1 2-2h7.5A1.5 1.5 0 0 1 15 5.5",
  down: "M12 5v14M6 13l6 6 6-6",
  edit: "M4 20l1-4.5L16 4.5a2.1 2.1 0 0 1 3 0l.5.5a2.1 2.1 0 0 1 0 3L8.5 19zM14 6.5l3.5 3.5",
  export: "M12 4v11M7.5 10.5L12 15l4.5-4.5M5 19.5h14",
  file: "M13.5 3.5H7.5a2 2 0 0 0-2 2v13a2 2 0 0 0 2 2h9a2 2 0 0 0 2-2v-10zM13.5 3.5v5h5M9 13h6M9 16.5h4",
  fold: "M6.5 9.5L12 15l5.5-5.5",
  import: "M12 15V4M7.5 8.5L12 4l4.5 4.5M5 19.5h14",
  key: "M11.5 12.5L20 4M16.5 7.5l3 3M4 16a4.3 4.3 0 1 0 8.6 0A4.3 4.3 0 1 0 4 16",
  left: "M14.5 6.5L9 12l5.5 5.5",
  menu: "M4 7h16M4 12h16M4 17h10",
  microphone: "M9 6a3 3 0 0 1 6 0v5a3 3 0 0 1-6 0zM5.5 11a6.5 6.5 0 0 0 13 0M12 17.5V21",
  model: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  plus: "M12 5v14M5 12h14",
  regenerate: "M19.5 13a7.5 7.5 0 1 1-2.2-6.3L20 9.5M20 4.5v5h-5",
  right: "M9.5 6.5L15 12l-5.5 5.5",
  send: "M12 19V5M6 11l6-6 6 6",
  settings: "M4 7.5h9M18 7.5h2M4 16.5h2M11 16.5h9M13 7.5a2.5 2.5 0 1 0 5 0 2.5 2.5 0 1 0-5 0M6 16.5a2.5 2.5 0 1 0 5 0 2.5 2.5 0 1 0-5 0",
  status: "M3 13h4l3-8 4 14 3-8 1 2h3",
  stop: "M8 8h8v8H8z",
  theme: "M20 14.5A8.3 8.3 0 1 1 9.5 4 6.7 6.7 0 0 0 20 14.5z",
  tokens: "M5 6h14M5 12h9M5 18h4",
  trash: "M4.5 7h15M9.5 7V4.5h5V7M6.5 7l1 13h9l1-13M10.3 11v5M13.7 11v5",
  users: "M5.5 8a3.5 3.5 0 1 0 7 0 3.5 3.5 0 1 0-7 0M3 20a6 6 0 0 1 12 0M16 4.8a3.5 3.5 0 0 1 0 6.4M18 14.8a6 6 0 0 1 3 5.2",
};

export function icon(name) {
  const properties = { class: `icon icon-${name}`, viewBox: "0 0 24 24", "aria-hidden": "true" };
  return svg("svg", properties, svg("path", { d: ICONS[name] }));
}

export function logo() {
  return h("img", { class: "logo", src: new URL("icon.svg", import.meta.url), alt: "" });
}

export function button(label, onclick, className = "plain") {
  return h("button", { type: "button", class: className, onclick }, label);
}

export function iconButton(name, label, onclick, className = "") {
  const properties = { class: `tool ${className}`.trim(), title: label, "aria-label": label };
  return h("button", { type: "button", ...properties, onclick }, icon(name));
}

/** The clipboard's own interface is missing over plain HTTP, as from a phone on the same network. */
async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const focused = document.activeElement;
    const holder = h("textarea", { class: "unseen", readonly: true }, text);
    (focused?.closest("dialog") ?? document.body).append(holder);
    holder.select();
    const copied = document.execCommand("copy");
    holder.remove();
    focused?.focus();
    return copied;
  }
}

/** `text` is called with the button when it is pressed. */
export function copyButton(label, text) {
  const self = iconButton("copy", label, async () => {
    if (!(await copyText(text(self)))) return;
    self.replaceChildren(icon("check"));
    setTimeout(() => self.replaceChildren(icon("copy")), 1500);
  });
  return self;
}

export function field(label, control) {
  return h("label", { class: "field" }, h("span", {}, label), control);
}

export function form(onSubmit, ...content) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return h("form", { onsubmit }, ...content);
}

/** Opens a modal dialog, which is removed when it closes. With the class "stays", a stray click does not close it. */
export function openDialog(title, ...content) {
  const close = iconButton("close", "Close", () => dialog.close());
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose: () => dialog.remove() },
    h("div", { class: "sheet" }, h("header", {}, h("h2", {}, title), close), ...content),
  );
  // A press on the backdrop has the dialog as its target, and so has one on its scroll bar.
  dialog.addEventListener("mousedown", ({ target, clientX: x, clientY: y }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    const isOutside = target === dialog && (x < left || x > right || y < top || y > bottom);
    if (isOutside && !dialog.classList.contains("stays")) dialog.close();
  });
  for (const closed of document.querySelectorAll("dialog:not([open])")) closed.remove(); // their event may be late
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Asks before what cannot be undone. */
export function confirmFirst(question, verb, act) {
  const cancel = h("button", { type: "button", autofocus: true, onclick: () => dialog.close() }, "Cancel");
  const footer = h("footer", {}, cancel, h("button", { class: "primary" }, verb));
  const dialog = openDialog(verb, form(() => (dialog.close(), act()), h("p", { class: "warning" }, question), footer));
}

/** Fills `parent` with lists anew. The keyboard stays on the same button of the same entry, or goes to `fallback`. */
export function keepingFocus(parent, fallback, children) {
  const entry = parent.contains(document.activeElement) && document.activeElement.closest("li");
  const place = entry && [...entry.querySelectorAll("button")].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  if (!entry) return;
  const same = [...parent.querySelectorAll("li")].find((each) => each.ariaLabel === entry.ariaLabel);
  (same?.querySelectorAll("button")[place] ?? fallback).focus();
}

/** Makes a text area as tall as its text. */
export function fitHeight(area) {
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight}px`;
}

/** Whether a key press is the input method's. Safari ends the composition before its last key. */
export function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}

/** Whether a key press means "send". On a touch screen, Enter starts a line. */
export function isSubmit(event) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return false;
  return event.ctrlKey || event.metaKey || !hasTouchScreen();
}

export function hasTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** Such as "12K". */
export function compact(count) {
  return count.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
}

export function byteSize(bytes) {
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(bytes < 1e7 ? 1 : 0)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
}
