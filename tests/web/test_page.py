"""The chat page, served by ingle."""

import json
import math
import re

import pytest
from playwright.sync_api import expect

import chromium
from chat_page import Chat
from puppets import asked, puppet
from serving import CHAT, RUNNING, error_of, serve, until, user
from support import INGLE, REAL_MODEL, output, real_model

HOSTILE = (
    "<img src=x onerror=alert(1)> <script>alert(2)</script>\n\n"
    "[one](javascript:alert(3)) [two](data:text/html,hi) ![three](http://localhost:9/a.png)"
)
CODE = "if a < b:\n\tprint('<b>')"
REPLIES = {
    asked(): "Hello.",
    asked("Ping"): "Pong.",
    asked("Ponder"): "<think>\nEasy.\n</think>\n\nFour.",
    asked("Attack"): HOSTILE,
    asked("Code"): f"Try:\n```python\n{CODE}\n```",
    asked("Sing"): "la " * 20,
}


@pytest.fixture(scope="module")
def server():
    with serve(puppet(REPLIES, context=65536), "--served-model-name", "maker/puppet") as running:
        yield running


@pytest.fixture
def chat(page, server):
    return Chat(page, server.url)


def never_end(route):
    route.continue_(post_data=json.dumps(route.request.post_data_json | {"ignore_eos": True}))


def test_a_conversation_with_a_real_model_is_stopped_and_kept(page):
    with serve(real_model(), "--served-model-name", REAL_MODEL) as server:
        chat = Chat(page, server.url)
        chat.set(Temperature=0, Max_tokens=12)
        assert "Paris" in chat.say("What is the capital of France?")
        expect(chat.last).to_contain_text(re.compile(r"[\d.]+\stokens/s.*first\stoken\sin\s\d"))
        assert "Rome" in chat.say("And of Italy?")
        chat.set(Max_tokens="")
        page.route(f"**{CHAT}", never_end)
        chat.send("Write a very long story about a dragon.")
        expect(chat.answers.nth(2)).to_contain_text(re.compile(r"(\w+\W+){4}"))
        chat.button("Stop").click()
        chat.settle()
        expect(chat.last).to_contain_text("Stopped")
        server.when(lambda now: now[499] == 1 and now[RUNNING] == 0)
        answers = chat.answers.all_inner_texts()
        page.reload()
        expect(chat.last).to_contain_text("Stopped")
        assert chat.answers.all_inner_texts() == answers
        expect(chat.titles).to_have_text(["What is the capital of France?"])
        page.unroute(f"**{CHAT}")
        chat.button("New conversation").click()
        chat.button("Settings").click()
        page.get_by_role("switch").check()
        page.get_by_label("Max tokens").fill("1")
        chat.button("Done").click()
        chat.say("Name a colour.")
        chat.last.locator(".token-text").focus()
        scores = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 5}
        [choice] = server.post(CHAT, messages=user("Name a colour."), **scores)["choices"]
        rivals = choice["logprobs"]["content"][0]["top_logprobs"]
        shown = [line.split() for line in chat.last.locator(".rivals li").all_text_contents()]
        tokens = [each["token"].replace(" ", "␣").replace("\n", "↵") for each in rivals]
        assert [token for token, _ in shown] == tokens
        shares = [100 * math.exp(each["logprob"]) for each in rivals]
        assert [float(share[:-1]) for _, share in shown] == pytest.approx(shares, abs=0.051)


def test_hostile_markdown_is_text_and_nothing_comes_from_elsewhere(page, server):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    chat = Chat(page, server.url)
    shown = chat.say("<b>Attack")
    assert shown == HOSTILE.replace("![three](http://localhost:9/a.png)", "Image: three")
    tags = chat.answers.locator("*").evaluate_all("all => all.map((each) => each.tagName)")
    assert tags == ["P", "P", "A"]
    expect(chat.questions).to_have_text(["<b>Attack"])
    expect(chat.titles).to_have_text(["<b>Attack"])
    assert addresses and all(address.startswith(f"{server.url}/") for address in addresses)


def test_the_files_and_their_policy(server):
    reply = server.ask("/")
    assert reply.headers["Content-Type"] == "text/html; charset=utf-8"
    policy = reply.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'") and "frame-ancestors 'none'" in policy
    assert not re.search(r"unsafe|\*|https?:|data:", policy)
    for path in ("/page/../metrics", "/page/absent.js", "/page/index.html", "/page/"):
        error_of(server.ask(path), 404)
    library = server.ask("/page/lib/markdown-it.js")
    again = server.ask("/page/lib/markdown-it.js", If_None_Match=library.headers["ETag"])
    assert (library.status, again.status, again.text) == (200, 304, "")
    error_of(server.ask("/", {}), 405)
    error_of(server.ask("/", Host="rebound.example"), 403)


def test_thinking_folds_and_code_is_copied(chat, profile):
    profile.grant_permissions(["clipboard-read", "clipboard-write"])
    assert chat.say("Ponder") == "Four."
    expect(chat.page.get_by_text("Easy.")).to_be_hidden()
    chat.page.get_by_text("Thought for").click()
    expect(chat.page.get_by_text("Easy.")).to_be_visible()
    chat.say("Code")
    for label, text in (("Copy the code", CODE), ("Copy", REPLIES[asked("Code")])):
        chat.button(label).click()
        chat.button(label).locator(".icon-check").wait_for()
        assert chat.page.evaluate("navigator.clipboard.readText()") == text


def test_edits_and_other_answers_keep_what_they_replace(chat):
    chat.set(System_prompt="Be brief.", Top_k=3)
    chat.say("Hi")
    chat.say("Ponder")
    chat.input.press("ArrowUp")
    chat.page.get_by_label("Edited message").fill("Ping")
    with chat.page.expect_request(f"**{CHAT}") as sent:
        chat.page.keyboard.press("Enter")
    body = sent.value.post_data_json
    assert [turn["content"] for turn in body["messages"]] == ["Be brief.", "Hi", "Hello.", "Ping"]
    assert body["top_k"] == 3 and "temperature" not in body
    expect(chat.answers).to_have_text(["Hello.", "Pong."])
    chat.button("Regenerate").click()
    expect(chat.last.locator(".versions")).to_have_text("2/2")
    chat.settle()
    chat.page.reload()
    chat.page.locator(".question").last.get_by_label("Previous version").click()
    expect(chat.answers).to_have_text(["Hello.", "Four."])


def test_the_keyboard_and_the_status_view(chat):
    keys = chat.page.keyboard
    expect(chat.input).to_be_focused()
    chat.page.locator(".picker").wait_for()
    keys.type("Now")
    keys.press("Shift+Enter")
    keys.type("Sing")
    keys.press("Enter")
    expect(chat.answers).to_contain_text(["la la"])
    chat.button("Status").click()
    expect(chat.page.get_by_label("Queue")).to_contain_text("1 running")
    expect(chat.page.get_by_label("Generation").locator("b")).to_have_text(re.compile("[1-9]"))
    chat.page.go_back()
    expect(chat.button("Stop")).to_be_visible()
    keys.press("Escape")
    expect(chat.last).to_contain_text("Stopped")
    assert chat.questions.inner_text() == "Now\nSing"
    keys.press("Control+Shift+O")
    expect(chat.questions).to_have_count(0)
    keys.press("Control+K")
    keys.type("nothing")
    expect(chat.titles).to_have_count(0)


def test_no_dictation_where_the_sound_would_leave_the_machine(page, server):
    page.add_init_script("window.SpeechRecognition = class { start() {} }")
    expect(Chat(page, server.url).button("Dictate")).to_have_count(0)


def test_a_phone_and_dictation(browser, server):
    """The speech service is a stand-in, which lacks its language at first."""
    with chromium.profile(browser, **chromium.PHONE, color_scheme="dark") as profile:
        profile.add_init_script(
            """window.SpeechRecognition = class {
                static async install() { return (window.installed = true); }
                set processLocally(value) { this.isLocal = value; }
                start() {
                    const transcript = this.isLocal ? "Code" : "Leaked";
                    if (window.installed) return this.onresult({ results: [[{ transcript }]] });
                    this.onerror({ error: "language-not-supported" });
                    this.onend();
                }
                abort() {}
            }"""
        )
        chat = Chat(profile.new_page(), server.url)
        chat.input.fill("w" * 200)
        chat.button("Dictate").tap()
        expect(chat.toast).to_contain_text("Dictation is ready")
        chat.button("Dictate").tap()
        expect(chat.input).to_have_value("w" * 200 + " Code")
        chat.input.press_sequentially("!")
        expect(chat.button("Dictate")).to_have_attribute("aria-pressed", "false")
        chat.button("Send").tap()
        chat.settle()
        overflows = "(each) => each.scrollWidth > each.clientWidth"
        assert not any(
            chat.page.locator(part).evaluate(overflows) for part in ("html", ".scroller")
        )
        chat.button("Conversations").tap()
        colour = "getComputedStyle(document.body).backgroundColor"
        dark = chat.page.evaluate(colour)
        for theme, is_dark in (("system", False), ("light", True)):
            chat.button(f"Theme: {theme}").tap()
            assert (chat.page.evaluate(colour) == dark) == is_dark
        chat.page.emulate_media(color_scheme="light")
        chat.button("Theme: system").tap()
        assert chat.page.evaluate(colour) == dark
        chat.titles.tap()
        expect(chat.titles).to_be_hidden()


def test_the_key_the_picker_and_a_server_that_leaves(page, tmp_path):
    cache = {"HF_HUB_CACHE": str(tmp_path)}
    output(INGLE, "link", puppet(REPLIES, context=65536), "first", env=cache)
    output(INGLE, "link", puppet({asked(): "Hi, I am the other."}, context=64), "other", env=cache)
    with serve(None, "--api-key", "sesame", env=cache) as server:
        chat = Chat(page, server.url)
        for key in ("wrong", "sesame"):
            page.get_by_label("Key", exact=True).fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text("does not accept")).to_have_count(int(key == "wrong"))
        assert chat.say("Hi") == "Hello."
        # A slip does not cost the key that works.
        chat.button("API key").click()
        page.get_by_label("Key", exact=True).fill("slip")
        page.keyboard.press("Enter")
        page.get_by_text("does not accept").wait_for()
        assert page.evaluate("sessionStorage.getItem('ingle.key')") == "sesame"
        page.reload()
        page.get_by_label("Model", exact=True).select_option("other")
        chat.say("Too long " * 10)
        expect(chat.last).to_contain_text("maximum context length is 64")
        chat.button("New conversation").click()
        assert chat.say("Hi") == "Hi, I am the other."
        page.get_by_label("Model", exact=True).select_option("first")
        chat.send("Sing")
        expect(chat.answers.last).to_contain_text("la la")
        server.process.kill()
        until(lambda: server.process.poll() is not None)
        expect(chat.last).to_contain_text(re.compile("la la.*connection broke", re.S))
        expect(chat.banner).to_contain_text("cannot be reached")
