"""The admin's panels, of models and of keys, worked by keyboard."""

import dataclasses
import json
import threading

from playwright.sync_api import expect

from chat_page import Chat
from puppets import asked, puppet
from serving import CHAT, serve, until, user
from support import INGLE, output

MODEL = "maker/puppet"


def entry(page, name, title):
    return page.get_by_role("list", name=title).get_by_role("listitem", name=name, exact=True)


def confirm(page):
    """Cancel has the keyboard at first."""
    expect(page.locator("dialog:has(.warning)").get_by_text("Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")


def test_a_model_is_downloaded_loaded_unloaded_and_deleted(page, hub, tmp_path):
    folder, hold = puppet({asked(): "Hello."}), threading.Event()
    hub.publish(MODEL, {file.name: file.read_bytes() for file in folder.iterdir()})
    hub.spoil("model.safetensors", lambda r: dataclasses.replace(r, cut_at=10**6, hold=hold))
    with serve(None, env={"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url}) as server:
        chat, name = Chat(page, server.url), page.get_by_label("Model to download")
        chat.button("Download a model").press("Enter")
        suggested = server.ask("/api/suggestions").data["models"]
        offered = page.get_by_role("list", name="Suggested").locator("b")
        expect(offered).to_have_text([each["name"] for each in suggested if each["fits"]])
        name.fill("maker/absent")
        name.press("Enter")
        expect(page.locator(".panel .complaint")).to_contain_text("maker/absent")
        name.fill(MODEL)
        name.press("Enter")
        download = entry(page, MODEL, "Downloads")
        expect(download).to_contain_text(" MB of ")
        until(lambda: hub.downloads("model.safetensors"))
        download.get_by_text("Cancel").press("Enter")
        expect(name).to_be_focused()
        assert server.ask("/v1/models").data["data"] == []
        hold.set()
        name.press("Enter")
        model = entry(page, MODEL, "On this server")
        model.get_by_text("Load", exact=True).press("Enter")
        expect(model.get_by_text("Unload", exact=True)).to_be_focused()
        assert [each["id"] for each in server.ask("/api/ps").data["models"]] == [MODEL]
        page.keyboard.press("Enter")
        expect(model.get_by_text("Load", exact=True)).to_be_focused()
        page.keyboard.press("Escape")
        assert chat.say("Hi") == "Hello."
        chat.button("Models").press("Enter")
        chat.button(f"Delete {MODEL}").press("Enter")
        confirm(page)
        expect(model).to_have_count(0)
        assert not list(tmp_path.rglob("*.safetensors"))


def test_keys_are_made_limited_rotated_and_revoked(page, tmp_path):
    home = {"INGLE_HOME": str(tmp_path)}
    root = output(INGLE, "keys", "create", "root", "--admin", env=home).strip()

    def listed(name):
        keys = json.loads(output(INGLE, "keys", "list", "--json", env=home))
        return next(key for key in keys if key["name"] == name)

    def take_secret():
        secret = page.get_by_label("The new key").input_value()
        page.keyboard.press("Enter")
        expect(page.get_by_label("The new key")).to_have_count(0)
        return secret

    def connect(key):
        page.get_by_label("Key", exact=True).fill(key)
        page.keyboard.press("Enter")

    with serve(puppet({asked(): "Hello."}), "--keys", env=home) as server:

        def ask(key):
            return server.ask(CHAT, {"messages": user("Hi")}, Authorization=f"Bearer {key}")

        chat = Chat(page, server.url)
        connect(root)
        chat.button("Keys and usage").press("Enter")
        chat.button("New key").press("Enter")
        page.keyboard.type("root\n")
        expect(page.locator("dialog form .complaint")).to_contain_text("root")
        page.get_by_label("Name", exact=True).fill("<b>ann")
        page.get_by_label("Tokens a day").fill("5000")
        page.keyboard.press("Enter")
        first = take_secret()
        assert first not in page.content() and listed("<b>ann")["tokens_per_day"] == 5000
        used = ask(first).data["usage"]["total_tokens"]
        usage = {"Authorization": f"Bearer {root}"}
        until(
            lambda: any(d["total_tokens"] for d in server.ask("/admin/usage", **usage).data["data"])
        )
        chat.button("Limits of <b>ann").press("Enter")
        page.get_by_label("Tokens a day").fill("")
        page.get_by_label("Requests a minute").fill("70")
        page.keyboard.press("Enter")
        ann = entry(page, "<b>ann", "All keys")
        expect(ann.locator("small").last).to_have_text("70 requests a minute")
        expect(page.locator(".usage li")).to_have_text([f"<b>ann {used} tokens, 1 request"])
        expect(page.locator(".usage rect")).to_contain_text([f"{used} tokens"])
        chat.button("Rotate <b>ann").press("Enter")
        confirm(page)
        second = take_secret()
        assert (ask(first).status, ask(second).status) == (401, 200)
        # The page goes on working when its own key is rotated.
        chat.button("Rotate root").press("Enter")
        confirm(page)
        root = take_secret()
        page.reload()
        expect(page.locator(".places button:visible")).to_have_count(2)
        chat.button("API key").press("Enter")
        connect(second)
        expect(page.locator(".places button:visible")).to_have_count(0)
        chat.button("API key").press("Enter")
        connect(root)
        chat.button("Keys and usage").press("Enter")
        chat.button("Revoke <b>ann").press("Enter")
        confirm(page)
        expect(ann).to_contain_text("revoked")
        assert ask(second).status == 401
