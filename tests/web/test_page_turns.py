"""The turns of a conversation: fitted to the context, edited, deleted, continued and scored."""

import pytest
from playwright.sync_api import expect

from chat_page import Chat
from puppets import asked, puppet
from serving import CHAT, serve, until

COUNT = "One, two, three, four, five."
REPLIES = {
    asked(): "Hello.",
    asked("Count"): COUNT,
    asked("Bird"): "A 🦩",
    asked("Sum"): "$x^*$\n\n```c\nreturn;\n```",
}


@pytest.fixture(scope="module")
def server():
    with serve(puppet(REPLIES, context=512), "--temperature", "0.25") as running:
        yield running


@pytest.fixture
def chat(page, server):
    """`sent` has the body of each request for an answer."""
    sent = []
    page.on("request", lambda each: each.url.endswith(CHAT) and sent.append(each.post_data_json))
    chat = Chat(page, server.url)
    chat.sent = sent
    return chat


def texts(request):
    return [message["content"] for message in request["messages"]]


def test_the_oldest_turns_are_left_out_and_marked(chat, server):
    page, questions = chat.page, [f"{number} {'x' * 78}" for number in range(7)]
    chat.set(System_prompt="Be brief.")
    assert [chat.say(question) for question in questions[:5]] == ["Hello."] * 5
    # A turn is 107 tokens, and 448 may be used. The cut goes deeper, so that it can then stay.
    assert [texts(each)[1][0] for each in chat.sent] == list("00002")
    assert texts(chat.sent[-1])[0] == "Be brief."
    usage = server.post(CHAT, messages=chat.sent[-1]["messages"])["usage"]
    page.reload()
    expect(page.locator(".cut + .question .bubble")).to_have_text(questions[2])
    expect(page.get_by_role("meter")).to_have_text(f"{usage['total_tokens']} / 512")
    chat.say(questions[5])
    assert texts(chat.sent[-1])[1] == questions[2]
    chat.say("y" * 600)
    expect(chat.last).to_contain_text("maximum context length is 512")
    assert chat.say("Short") == "Hello."
    # If the count misleads, the refusal has the same effect.
    page.route("**/tokenize", lambda route: route.fulfill(json={"count": 1}))
    assert chat.say("z" * 460) == "Hello."
    expect(page.locator(".cut + .question .bubble")).to_have_text("z" * 460)


def test_any_message_is_edited_or_deleted_and_an_answer_continued(chat, profile):
    page, keys = chat.page, chat.page.keyboard
    for text in ("First", "Second"):
        chat.say(text)
    deaf = profile.new_page()
    deaf.add_init_script("window.BroadcastChannel = class { postMessage() {} }")
    stale = Chat(deaf, page.url)
    page.locator(".answer").first.get_by_label("Edit", exact=True).press("Enter")
    keys.type("\nYes.")
    keys.press("Control+Enter")
    expect(chat.answers).to_have_text(["Hello.Yes.", "Hello."])
    page.locator(".answer").first.get_by_label("Previous version").press("Enter")
    expect(chat.answers).to_have_text(["Hello.", "Hello."])
    keys.press("Enter")
    for undoes in (True, False):
        page.locator(".question").last.get_by_label("Delete the message").press("Enter")
        expect(chat.questions).to_have_text(["First"])
        if undoes:
            chat.button("Undo").press("Enter")
            expect(chat.questions).to_have_text(["First", "Second"])
    chat.last.get_by_label("Delete the message").press("Enter")
    chat.set(Max_tokens=8)
    assert chat.say("Count") == COUNT[:8]
    assert texts(chat.sent[-1]) == ["First", "Hello.\nYes.", "Count"]
    chat.set(Max_tokens="")
    chat.button("Continue").press("Enter")
    expect(chat.answers.last).to_have_text(COUNT)
    chat.settle()
    expect(chat.button("Continue")).to_have_count(0)
    # A tab that has heard of none of it brings nothing back, and takes nothing away.
    page.locator(".question").first.get_by_label("Delete the message").press("Enter")
    until(lambda: chat.saved()[0]["messages"][0].get("deleted"))
    stale.say("Late")
    page.reload()
    contents = [message["content"] for message in chat.saved()[0]["messages"]]
    assert "First" not in contents and contents.count("Second") == 1
    assert COUNT in contents and "Late" in contents


def test_settings_in_force_probabilities_and_libraries_that_come_late(chat):
    page, keys = chat.page, chat.page.keyboard
    chat.say("Sum")
    expect(chat.last.locator(".katex annotation")).to_have_text("x^*")
    expect(chat.last.locator(".hl-keyword")).to_have_text("return")
    assert page.evaluate("document.fonts.load('italic 1em KaTeX_Math').then((all) => all.length)")
    chat.button("Settings").press("Enter")
    expect(page.get_by_label("Temperature")).to_have_value("0.25")
    page.get_by_label("Temperature").fill("100")
    page.get_by_role("switch").press("Space")
    keys.press("Escape")
    chat.button("Settings").press("Enter")
    expect(page.get_by_label("Temperature")).to_have_value("100")
    chat.button("Reset the sampling").press("Enter")
    expect(page.get_by_label("Temperature")).to_have_value("0.25")
    keys.press("Escape")
    chat.say("Bird")
    assert "temperature" not in chat.sent[-1]
    page.reload()
    tokens = chat.last.locator(".token-text")
    expect(tokens).to_have_text("A 🦩")
    tokens.press("ArrowRight")
    expect(chat.last.locator(".chosen")).to_have_text("␣ 100.0%")
    chat.button("Probabilities").press("Enter")
    expect(chat.answers.last).to_have_text("A 🦩")
