"""Saved conversations: whatever goes wrong, none is lost."""

import copy
import json

import pytest
from playwright.sync_api import expect

import chromium
from chat_page import ON_TABLE, Chat
from puppets import asked, puppet
from serving import serve, until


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
    assert (export["format"], export["version"]) == ("ingle-conversations", 2)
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
        (json.dumps(before).replace("Hi", "Olá").encode("cp1252"), "not valid UTF-8"),
        (before | {"version": 3}, "format version 3"),
        (before | {"conversations": [good, None]}, "conversation 2 is not an object"),
        (spoilt(content=5), 'message 1 of conversation 2 has no valid "content"'),
        (spoilt(role="root"), '"role"'),
        (spoilt(parent=good["messages"][1]["id"]), "does not follow its parent"),
    ]:
        chat.load(content)
        expect(chat.toast).to_contain_text(complaint)
    chat.page.reload()
    assert chat.export() == before


def export_of(*texts, **fields):
    """One conversation, of those messages in a row."""
    messages = [
        {"id": f"m{i}", "parent": f"m{i - 1}" if i else None, "created": i, "content": text}
        | ({"role": "assistant", "finish": "stop"} if i % 2 else {"role": "user"})
        for i, text in enumerate(texts)
    ]
    conversation = {"id": "a", "title": texts[0], "changed": 1, "current": messages[-1]["id"]}
    conversations = [conversation | {"messages": messages} | fields]
    return {"format": "ingle-conversations", "version": 1, "conversations": conversations}


def test_imports_lose_and_hide_nothing(chat):
    encodings = ["utf-8", "utf-16-le", "utf-16-be"]
    for count, encoding in enumerate(encodings, 1):  # All have the same ids.
        text = json.dumps(export_of("é" * count, "Yes"), ensure_ascii=False)
        chat.load(f"\ufeff{text}".encode(encoding))
        expect(chat.titles).to_have_count(count)
    assert texts(chat.export()) == ["Yes"] * 3 + ["é", "éé", "ééé"]
    chat.load(export_of("é", "Yes", "Sure?", "Quite"))
    chat.page.get_by_role("link", name="é", exact=True).click()
    expect(chat.answers).to_have_text(["Yes", "Quite"])
    # A copy that has fewer messages, but was renamed later, at the end of time.
    chat.load(export_of("é", "Yes", title="Renamed", changed=8e15))
    expect(chat.page).to_have_title("Renamed · ingle")
    expect(chat.answers).to_have_text(["Yes", "Quite"])
    chat.say("More")
    chat.page.reload()
    expect(chat.answers).to_have_text(["Yes", "Quite", "Hello."])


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
    until(lambda: "la la" in str(chat.saved()))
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
    later = {"id": export["conversations"][0]["id"], "version": 3, "turns": ["precious"]}
    chat.page.evaluate(ON_TABLE % "table.put(argument)", later)
    chat.page.reload()
    expect(chat.banner).to_contain_text("cannot read")
    chat.load(export)
    expect(chat.toast).to_contain_text("Imported")
    assert later in chat.saved() and len(chat.saved()) == 2
    chat.titles.hover()
    chat.button("Delete").click()
    until(lambda: chat.saved() == [later])
