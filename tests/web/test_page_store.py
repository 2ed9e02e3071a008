"""Saved conversations: whatever goes wrong, none is lost."""

import copy
import json

import pytest
from playwright.sync_api import expect

import chromium
from chat_page import Chat
from puppets import asked, puppet
from serving import serve

# Runs `work` on the page's table, and resolves to the result of the request that it returns.
ON_TABLE = """(argument) => new Promise((resolve) => {
    indexedDB.open("ingle").onsuccess = ({ target }) => {
        const transaction = target.result.transaction("conversations", "readwrite");
        const table = transaction.objectStore("conversations"), request = %s;
        transaction.oncomplete = () => resolve(request.result);
    };
})"""


@pytest.fixture(scope="module")
def server():
    with serve(puppet({asked(): "Hello.", asked("Sing"): "la " * 20}, context=65536)) as running:
        yield running


@pytest.fixture
def chat(page, server):
    return Chat(page, server.url)


def texts(export):
    return sorted(m["content"] for each in export["conversations"] for m in each["messages"])


def test_export_import_rename_and_delete(chat, browser, server):
    chat.set(System_prompt="Be brief.")
    chat.say("Hi 🦩")
    chat.titles.hover()
    chat.button("Rename").click()
    chat.page.keyboard.type("Greeting\n")
    export = chat.export()
    assert (export["format"], export["version"]) == ("ingle-conversations", 1)
    with chromium.profile(browser) as profile:
        other = Chat(profile.new_page(), server.url)
        other.load(export)
        expect(other.titles).to_have_text(["Greeting"])
        assert other.export() == export
    # An older copy takes nothing away.
    chat.say("More")
    chat.load(export)
    expect(chat.toast).to_contain_text("Imported 1 conversation.")
    chat.titles.hover()
    chat.button("Delete").click()
    expect(chat.titles).to_have_count(0)
    chat.button("Undo").click()
    chat.say("Again")
    chat.page.reload()
    expect(chat.questions).to_have_text(["Hi 🦩", "More", "Again"])


def test_a_bad_import_changes_nothing(chat):
    chat.say("Hi")
    before = chat.export()
    good = before["conversations"][0] | {"id": "new"}

    def spoilt(**fields):
        bad = copy.deepcopy(good)
        bad["messages"][0] |= fields
        return before | {"conversations": [good, bad]}

    for content, complaint in [
        (json.dumps(before).encode()[:-20], "cut short"),
        (b"null", "not an export"),
        (before | {"version": 2}, "format version 2"),
        (before | {"conversations": [good, None]}, "conversation 2 is not an object"),
        (spoilt(content=5), 'message 1 of conversation 2 has no valid "content"'),
        (spoilt(role="root"), '"role"'),
        (spoilt(parent=good["messages"][1]["id"]), "does not follow its parent"),
    ]:
        chat.load(content)
        expect(chat.toast).to_contain_text(complaint)
    chat.page.reload()
    assert chat.export() == before


def test_two_tabs(chat, profile):
    chat.say("Hi")
    other = Chat(profile.new_page(), chat.page.url)
    other.say("From the other")
    expect(chat.questions).to_have_text(["Hi", "From the other"])
    # A tab that has heard of nothing since it opened, as when the browser has frozen it.
    deaf = profile.new_page()
    deaf.add_init_script("window.BroadcastChannel = class { postMessage() {} }")
    stale = Chat(deaf, chat.page.url)
    chat.say("One")
    stale.say("Two")
    other.say("Three")
    chat.page.reload()
    asked_for = ["From the other", "Hi", "One", "Three", "Two"]
    assert texts(chat.export()) == sorted(asked_for + ["Hello."] * 5)


def test_a_reload_keeps_half_an_answer_and_the_draft(chat):
    chat.send("Sing")
    chat.input.fill("Not sent yet")
    while "la la" not in str(chat.page.evaluate(ON_TABLE % "table.getAll()")):
        chat.page.wait_for_timeout(50)
    chat.page.reload()
    expect(chat.last).to_contain_text("la la")
    expect(chat.last).to_contain_text("Unfinished")
    expect(chat.input).to_have_value("Not sent yet")


def test_a_full_store(page, profile, server):
    session = profile.new_cdp_session(page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    chat = Chat(page, server.url)
    assert chat.say("Hi") == "Hello."
    expect(chat.banner).to_contain_text("storage is full")
    assert texts(chat.export()) == ["Hello.", "Hi"]
    session.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(chat.banner).to_have_count(0)
    page.reload()
    expect(chat.answers).to_have_text(["Hello."])


def test_a_blocked_store(page, server):
    page.add_init_script(
        """for (const name of ["indexedDB", "localStorage", "sessionStorage"])
            Object.defineProperty(window, name, { get() { throw new Error("denied"); } })"""
    )
    chat = Chat(page, server.url)
    expect(chat.banner).to_contain_text("does not let this page save")
    for text in ("One", "Two"):
        chat.say(text)
        chat.button("New conversation").click()
    assert texts(chat.export()) == ["Hello.", "Hello.", "One", "Two"]
    with page.expect_event("dialog") as warning:
        page.evaluate("setTimeout(() => location.reload())")
    assert warning.value.type == "beforeunload"
    warning.value.dismiss()
    expect(chat.titles).to_have_count(2)


def test_a_record_of_a_later_version_is_left_alone(chat):
    chat.say("Hi")
    export = chat.export()
    later = {"id": export["conversations"][0]["id"], "version": 2, "turns": ["precious"]}
    chat.page.evaluate(ON_TABLE % "table.put(argument)", later)
    chat.page.reload()
    expect(chat.banner).to_contain_text("cannot read")
    chat.load(export)
    expect(chat.toast).to_contain_text("Imported")
    assert later in chat.page.evaluate(ON_TABLE % "table.getAll()")
