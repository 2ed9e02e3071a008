// The list of conversations, and the page's own controls. On a phone it is a drawer.

import { lastActive } from "./conversation.js";
import { arrange, button, h, icon, iconButton, isComposing, logo } from "./dom.js";
import { exportConversations, importConversations } from "./transfer.js";

const THEMES = ["system", "light", "dark"];
const AGES = [
  [0, "Today"],
  [1, "Yesterday"],
  [7, "Last 7 days"],
  [30, "Last 30 days"],
];
const narrow = matchMedia("(max-width: 800px)");

function age(time) {
  const midnight = (date) => date.setHours(0, 0, 0, 0);
  const days = Math.round((midnight(new Date()) - midnight(new Date(time))) / 864e5);
  return AGES.find(([most]) => days <= most)?.[1] ?? "Earlier";
}

function mentions({ title, messages }, words) {
  const has = (text) => text.toLowerCase().includes(words);
  return !words || has(title) || messages.some(({ content }) => has(content));
}

class Row {
  constructor(app, id) {
    this.app = app;
    this.id = id;
    this.link = h("a", { href: `#/${id}`, dir: "auto", onclick: (event) => this.#open(event) });
    this.tools = h(
      "span",
      { class: "row-tools" },
      iconButton("edit", "Rename", () => this.#rename()),
      iconButton("trash", "Delete", () => this.#remove()),
    );
    this.element = h("div", { class: "row" }, this.link, this.tools);
  }

  get conversation() {
    return this.app.store.conversations.get(this.id);
  }

  #open(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    this.app.open(this.conversation);
  }

  /** The keyboard goes on from a neighbour, unless the page has put it somewhere. */
  #remove() {
    const links = [...this.element.parentNode.querySelectorAll("a")];
    const at = links.indexOf(this.link);
    this.app.remove(this.conversation);
    if (document.activeElement === document.body) (links[at + 1] ?? links[at - 1])?.focus();
  }

  #rename() {
    const input = h("input", { "aria-label": "Title", maxlength: 200, value: this.conversation.title });
    input.onblur = () => {
      input.onblur = null;
      const title = input.value.trim();
      this.element.replaceChildren(this.link, this.tools);
      if (title && this.conversation) this.app.change(this.conversation, { title });
    };
    input.onkeydown = (event) => {
      if (isComposing(event) || (event.key !== "Enter" && event.key !== "Escape")) return;
      event.preventDefault();
      if (event.key === "Escape") input.value = "";
      input.blur();
      this.link.focus();
    };
    this.element.replaceChildren(input);
    input.select();
    input.focus();
  }

  render() {
    const { conversation, showsStatus, runs } = this.app;
    const title = this.conversation.title || "Untitled";
    if (this.link.title !== title) this.link.textContent = this.link.title = title;
    this.link.setAttribute("aria-current", !showsStatus && conversation.id === this.id ? "page" : "false");
    this.element.classList.toggle("busy", runs.has(this.id));
  }
}

export class Sidebar {
  #rows = new Map();
  #isOpen;

  constructor(app) {
    this.app = app;
    this.#isOpen = !narrow.matches && !app.preferences.get("hidesSidebar");
    narrow.addEventListener("change", () => this.#setOpen(!narrow.matches && !app.preferences.get("hidesSidebar")));
    const label = { placeholder: "Search", "aria-label": "Search the conversations" };
    this.search = h("input", { type: "search", ...label, oninput: () => this.render() });
    this.list = h("nav", { "aria-label": "Conversations" });
    this.models = button([icon("model"), "Models"], () => app.modelsPanel.open(), "quiet");
    this.keys = button([icon("users"), "Keys and usage"], () => app.keysPanel.open(), "quiet");
    this.scrim = h("div", { class: "scrim", onclick: () => this.uncover() });
    this.element = h(
      "aside",
      { class: "sidebar" },
      h("div", { class: "brand" }, logo(), "ingle"),
      button([icon("plus"), "New conversation"], () => app.open(null), "plain new"),
      this.search,
      this.list,
      h("div", { class: "places" }, this.models, this.keys),
      this.#footer(),
    );
    this.#setTheme(app.preferences.get("theme"));
  }

  #footer() {
    const { app } = this;
    const file = h("input", { type: "file", accept: ".json,application/json", hidden: true });
    file.onchange = async () => {
      if (file.files[0]) await importConversations(app, file.files[0]);
      file.value = "";
    };
    this.status = button([icon("status"), "Status"], () => app.toggleStatus(), "quiet");
    this.status.hidden = !app.transport.status;
    this.key = iconButton("key", "API key", () => app.askForKey());
    this.theme = iconButton("theme", "Theme", () => {
      // Each press shows: it goes from the system's theme to the other one, and back.
      const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
      this.#setTheme(document.documentElement.dataset.theme === other ? "system" : other);
      app.preferences.set("theme", document.documentElement.dataset.theme);
    });
    return h(
      "footer",
      {},
      this.status,
      h("span", { class: "spring" }),
      this.key,
      iconButton("import", "Import conversations", () => file.click()),
      iconButton("export", "Export conversations", () => exportConversations(app)),
      this.theme,
      file,
    );
  }

  #setTheme(name) {
    const theme = THEMES.includes(name) ? name : THEMES[0];
    document.documentElement.dataset.theme = theme;
    this.theme.title = this.theme.ariaLabel = `Theme: ${theme}`;
  }

  get coversPage() {
    return this.#isOpen && narrow.matches;
  }

  /** Esc then empties the field. */
  get isSearching() {
    return document.activeElement === this.search && this.search.value !== "";
  }

  #setOpen(isOpen) {
    this.#isOpen = isOpen;
    this.render();
  }

  toggle() {
    this.#setOpen(!this.#isOpen);
    if (!narrow.matches) this.app.preferences.set("hidesSidebar", !this.#isOpen);
    else (this.#isOpen ? this.element : this.app.main).querySelector("button").focus();
  }

  uncover() {
    if (this.coversPage) this.#setOpen(false);
  }

  startSearch() {
    this.#setOpen(true);
    this.search.focus();
    this.search.select();
  }

  render() {
    const { store, transport, element, main, showsStatus, rights } = this.app;
    element.classList.toggle("has-sidebar", this.#isOpen);
    this.element.inert = !this.#isOpen;
    main.inert = this.coversPage;
    this.models.hidden = !rights.admin;
    this.keys.hidden = !rights.manages_keys;
    this.key.hidden = !transport.hasKey?.();
    this.status.setAttribute("aria-pressed", showsStatus);
    const words = this.search.value.trim().toLowerCase();
    const found = [...store.conversations.values()]
      .filter((conversation) => mentions(conversation, words))
      .map((conversation) => [lastActive(conversation), conversation.id])
      .sort(([a], [b]) => b - a);
    const rows = new Map(found.map(([, id]) => [id, this.#rows.get(id) ?? new Row(this.app, id)]));
    this.#rows = rows;
    const nodes = found.flatMap(([time, id], i) => {
      rows.get(id).render();
      const startsGroup = i === 0 || age(time) !== age(found[i - 1][0]);
      return [...(startsGroup ? [h("h2", {}, age(time))] : []), rows.get(id).element];
    });
    arrange(this.list, nodes.length ? nodes : [h("p", {}, words ? "Nothing matches." : "No conversations yet.")]);
  }
}
