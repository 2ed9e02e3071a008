// The admin's panel of keys: their limits and use, and making, changing, rotating and revoking them.

import { button, compact, confirmFirst, copyButton, field, form, h, iconButton, keepingFocus, openDialog } from "./dom.js";
import { UsageChart } from "./usage.js";

const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
  tokens_per_day: "Tokens a day",
  tokens_per_month: "Tokens a month",
  max_concurrent: "Requests at once",
};

const day = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 10);

function showSecret({ name, key }) {
  const secret = h("input", { readonly: true, value: key, "aria-label": "The new key", autofocus: true, onfocus: () => secret.select() });
  const dialog = openDialog(
    `The key of ${name}`,
    form(
      () => dialog.close(),
      h("p", { class: "hint" }, "Copy it now. The server keeps only its hash, and cannot show it again."),
      h("div", { class: "inline secret" }, secret, copyButton("Copy the key", () => key)),
      h("footer", {}, h("button", { class: "primary" }, "Done")),
    ),
  );
  dialog.classList.add("stays");
}

/** `key` is null for a new one. `submit` gets only what has changed, and may throw. */
function editKey(key, submit) {
  const input = (name, properties) => h("input", { name, autocomplete: "off", ...properties });
  const name = !key && input("name", { required: true, autofocus: true, maxlength: 64, autocapitalize: "off" });
  const limits = Object.keys(LIMITS).map((limit) => input(limit, { type: "number", min: 1, placeholder: "No limit", value: key?.[limit] }));
  const expires = input("expires", { type: "date", value: key?.expires_at ? day(key.expires_at) : null });
  const models = input("models", { placeholder: "All", spellcheck: "false", value: key?.models?.join(", ") });
  const admin = input("admin", { type: "checkbox", checked: key?.admin });
  const complaint = h("p", { class: "complaint", role: "alert" });
  const done = h("button", { class: "primary" }, key ? "Save" : "Create");

  function valueOf(control) {
    if (control === admin) return admin.checked;
    if (!control.value.trim()) return null;
    if (control === models) return models.value.split(/[\s,]+/).filter(Boolean);
    return limits.includes(control) ? control.valueAsNumber : control.value.trim();
  }
  async function save() {
    const isChanged = (each) => each && (each === admin ? each.checked !== each.defaultChecked : each.value !== each.defaultValue);
    const changed = [name, ...limits, expires, models, admin].filter(isChanged);
    done.disabled = true;
    try {
      await submit(Object.fromEntries(changed.map((control) => [control.name, valueOf(control)])), () => dialog.close());
    } catch (error) {
      complaint.textContent = error.message;
    }
    done.disabled = false;
  }

  const dialog = openDialog(
    key ? `Limits of ${key.name}` : "New key",
    form(
      save,
      name && field("Name", name),
      h("div", { class: "fields" }, limits.map((limit) => field(LIMITS[limit.name], limit)), field("Expires (UTC)", expires)),
      field("Models, with commas between", models),
      h("label", { class: "check" }, admin, "Admin: may manage keys and models"),
      complaint,
      h("footer", {}, done),
    ),
  );
}

export class KeysPanel {
  constructor(app) {
    this.app = app;
    this.admin = app.transport.admin;
    this.chart = new UsageChart(() => this.#refresh());
    this.create = button("New key", () => editKey(null, (settings, close) => this.#create(settings, close)), "primary");
    this.complaint = h("p", { class: "complaint", role: "alert" });
    this.list = h("ul", { class: "entries", "aria-label": "All keys" });
    const heading = h("div", { class: "heading" }, h("h3", {}, "Keys"), this.create);
    this.element = h("div", { class: "panel" }, this.chart.element, heading, this.complaint, this.list);
  }

  open() {
    this.complaint.textContent = "";
    openDialog("Keys and usage", this.element);
    return this.#refresh();
  }

  async #refresh() {
    try {
      const { days } = this.chart;
      const [keys, usage] = await Promise.all([this.admin.keys(), this.admin.usage(days)]);
      if (days === this.chart.days) this.chart.show(usage);
      const sorted = keys.toSorted((a, b) => (a.status === "revoked") - (b.status === "revoked"));
      keepingFocus(this.list, this.create, sorted.map((key) => this.#entry(key)));
    } catch (error) {
      this.complaint.textContent = error.message;
    }
  }

  async #create(settings, close) {
    const made = await this.admin.createKey(settings);
    close();
    showSecret(made);
    await this.#refresh();
  }

  async #change({ id }, settings, close) {
    if (Object.keys(settings).length) await this.admin.changeKey(id, settings);
    close();
    await this.#refresh();
  }

  async #act(work) {
    this.complaint.textContent = "";
    await work().catch((error) => (this.complaint.textContent = error.message));
    await this.#refresh();
  }

  #entry(key) {
    const { id, name, hint, status, expires_at: expiry } = key;
    const isOwn = name === this.app.rights.key && status !== "revoked";
    const badges = [isOwn && "you", key.admin && "admin", status !== "active" && status].filter(Boolean);
    const limits = [
      ...Object.entries(LIMITS).map(([limit, words]) => key[limit] && `${compact(key[limit])} ${words.toLowerCase()}`),
      key.models && `only ${key.models.join(", ")}`,
      expiry && `expires ${day(expiry)}`,
    ].filter(Boolean);
    const used = `${compact(key.tokens_today)} tokens today · ${compact(key.tokens_this_month)} this month`;
    const rotate = async () => showSecret(await this.admin.rotateKey(id, isOwn));
    const lockout = isOwn ? " This page is using it." : "";
    const tools = [
      iconButton("settings", `Limits of ${name}`, () => editKey(key, (...edited) => this.#change(key, ...edited))),
      iconButton("regenerate", `Rotate ${name}`, () =>
        confirmFirst(`Give ${name} a new secret? The old one stops working at once.`, "Rotate", () => this.#act(rotate)),
      ),
      iconButton("trash", `Revoke ${name}`, () =>
        confirmFirst(`Revoke ${name} for good?${lockout}`, "Revoke", () => this.#act(() => this.admin.revokeKey(id))),
      ),
    ];
    const title = h("b", {}, name, h("code", {}, `${hint}…`), badges.map((text) => h("span", { class: `badge ${text}` }, text)));
    const words = h("div", {}, title, h("small", {}, used), h("small", {}, limits.join(" · ") || "No limits"));
    return h("li", { "aria-label": name, class: status }, words, status !== "revoked" && h("div", { class: "entry-tools" }, tools));
  }
}
