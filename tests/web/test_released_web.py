"""The chats that a release stored still open, and its manual's page still runs."""

import json

import pytest
from playwright.sync_api import expect

import chromium
from chat_page import Chat
from checkpoints import tiny
from puppets import asked, puppet
from serving import serve
from static_site import Engine
from support import REAL_MODEL, ROOT

FOLDERS = sorted(path.parent for path in (ROOT / "tests/released").glob("*/facts.json"))
# The database as the page made it when saved chats had version 1.
PLANT = """(records) => new Promise((resolve) => {
    const request = indexedDB.open("ingle", 1);
    request.onupgradeneeded = () => {
        const table = request.result.createObjectStore("conversations", { keyPath: "id" });
        for (const record of records) table.put(record);
    };
    request.onsuccess = () => resolve(request.result.close());
})"""

pytestmark = pytest.mark.parametrize("release", FOLDERS, ids=lambda folder: folder.name)


def by_id(export):
    return {conversation["id"]: conversation for conversation in export["conversations"]}


@pytest.mark.parametrize("kind", ["saved", "exported"])
def test_chats_open_whole(release, kind, page):
    exported = release / "chats-exported.json"
    with serve(puppet({asked(): "Hello."})) as server:
        if kind == "saved":
            page.goto(f"{server.url}/health")
            page.evaluate(PLANT, json.loads((release / "chats-saved.json").read_text()))
        chat = Chat(page, server.url)
        if kind == "exported":
            chat.load(exported.read_bytes())
        page.get_by_role("link", name="Hi", exact=True).click()
        expect(chat.answers).to_have_text(["Hello.", "Because 🦩"])
        assert by_id(chat.export()) == by_id(json.loads(exported.read_text()))
        if kind == "saved":  # Opening rewrites nothing, so a tab of the release can go on too.
            assert {record["version"] for record in chat.saved()} == {1}
        assert chat.say("More") == "Hello."
        page.reload()
        expect(chat.answers).to_have_text(["Hello.", "Because 🦩", "Hello."])


def test_the_manuals_module(release, browser, address, hub):
    program = json.loads((release / "programs.json").read_text())["browser-1.js"]
    folder = tiny()
    hub.publish(REAL_MODEL, {file.name: file.read_bytes() for file in folder.iterdir()})
    program = program.replace("./engine/", "./").replace("{\n", f'{{ endpoint: "{hub.url}",\n', 1)
    with chromium.profile(browser) as profile:
        page = Engine(profile.new_page(), address).page
        page.add_script_tag(content=f"{program}document.title = 'Ended';", type="module")
        expect(page).to_have_title("Ended")
        assert page.locator("body").text_content()
