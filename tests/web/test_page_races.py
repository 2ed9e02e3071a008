"""The page while it waits. The test holds each reply, and so decides the order of events."""

import itertools
import json

import pytest
from playwright.sync_api import expect

from chat_page import Chat
from puppets import asked, puppet
from serving import serve, until

HELD_STREAMS = """{
    const real = fetch;
    window.streams = [];
    window.fetch = async (url, { body, signal, ...rest }) => {
        if (!body) return real(url, rest);
        const start = (feed) => {
            streams.push({ feed, signal, body: JSON.parse(body) });
            signal.onabort = () => feed.error(signal.reason);
        };
        return new Response(new ReadableStream({ start }));
    };
}"""
# A byte at a time, so that characters and lines are split.
FEED = """([index, text]) => {
    for (const byte of new TextEncoder().encode(text))
        streams.at(index).feed.enqueue(Uint8Array.of(byte));
}"""
MODELS = {"data": [{"id": "one"}, {"id": "two"}]}
REFUSAL = {"status": 401, "json": {"error": {"message": "a key is needed"}}}


@pytest.fixture(scope="module")
def server():
    with serve(puppet({asked(): "Hello."})) as running:
        yield running


@pytest.fixture
def chat(page, server):
    page.add_init_script(HELD_STREAMS)
    page.route("**/v1/models", lambda route: route.fulfill(json=MODELS))
    return Chat(page, server.url)


def feed(chat, event, stream=-1):
    text = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
    chat.page.evaluate(FEED, [stream, f": keep-alive\n\ndata: {text}\n\n"])


def write(chat, text, stream=-1):
    feed(chat, {"choices": [{"delta": {"content": text}}]}, stream)


def test_switching_in_mid_answer_and_an_error_in_mid_stream(chat):
    chat.send("First")
    write(chat, "Olá ")
    chat.page.get_by_label("Model", exact=True).select_option("two")
    chat.button("New conversation").click()
    chat.send("Second")
    write(chat, "🦩", 0)
    write(chat, "Half", 1)
    feed(chat, {"error": {"message": "the <b>engine has stopped"}}, 1)
    expect(chat.last.locator(".failure")).to_have_text("The <b>engine has stopped")
    expect(chat.answers).to_have_text(["Half"])
    chat.page.get_by_role("link", name="First").click()
    expect(chat.answers).to_have_text(["Olá 🦩"])
    expect(chat.button("Regenerate")).to_be_disabled()
    assert chat.page.evaluate("streams.map(({ body }) => body.model)") == ["one", "two"]
    chat.page.get_by_role("link", name="First").hover()
    chat.page.locator(".row.busy").get_by_label("Delete").click()
    assert chat.page.evaluate("streams[0].signal.aborted")
    chat.button("Undo").click()
    expect(chat.last).to_contain_text("Stopped")
    expect(chat.answers).to_have_text(["Olá 🦩"])


def test_a_piece_that_comes_during_a_save_is_saved_too(chat):
    chat.send("Hi")
    until(chat.saved)
    chat.page.evaluate(
        """(text) => {
            const { put } = IDBObjectStore.prototype;
            IDBObjectStore.prototype.put = function (record) {
                if (record.messages[1].content === "Early") {
                    IDBObjectStore.prototype.put = put;
                    streams[0].feed.enqueue(new TextEncoder().encode(text));
                }
                return put.call(this, record);
            };
        }""",
        'data: {"choices": [{"delta": {"content": "Late"}}]}\n\n',
    )
    write(chat, "Early")
    until(lambda: "EarlyLate" in str(chat.saved()))


def test_only_a_meant_stop_stops_and_an_edit_is_not_lost(chat):
    keys, editor = chat.page.keyboard, chat.page.get_by_label("Edited message")
    chat.send("Hi")
    keys.press("Control+K")
    keys.type("x")
    keys.press("Escape")
    expect(chat.page.get_by_placeholder("Search")).to_have_value("")
    chat.button("Status").click()
    keys.press("Escape")
    chat.button("Close the status").click()
    chat.input.dispatch_event("keydown", {"key": "Escape", "keyCode": 229})
    assert not chat.page.evaluate("streams[0].signal.aborted")
    chat.input.fill("Draft")
    chat.button("Stop").click()
    chat.settle()
    chat.button("Send").dispatch_event("click", {"detail": 2})
    for composing in ({"isComposing": True}, {"keyCode": 229}):
        chat.input.dispatch_event("keydown", {"key": "Enter", **composing})
    expect(chat.input).to_have_value("Draft")
    chat.input.fill("")
    keys.press("ArrowUp")
    editor.fill("Much work")
    editor.dispatch_event("keydown", {"key": "Escape", "keyCode": 229})
    for _ in range(2):
        chat.button("Status").click()
    chat.input.press("ArrowUp")
    expect(editor).to_have_value("Much work")
    chat.send("More")
    expect(chat.button("Send the edit")).to_be_disabled()


def test_the_keyboard_keeps_its_place_and_a_dialog_its_edge(chat):
    for text in ("One", "Two"):
        chat.send(text)
        chat.button("New conversation").click()
    chat.page.get_by_role("link", name="Two").focus()
    for key in ("Tab", "Enter"):
        chat.page.keyboard.press(key)
    title = chat.page.get_by_label("Title")
    title.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    expect(title).to_be_focused()
    for key in ("Escape", "Tab", "Tab", "Enter"):
        chat.page.keyboard.press(key)
    expect(chat.page.get_by_role("link", name="One")).to_be_focused()
    chat.button("Settings").click()
    dialog = chat.page.locator("dialog[open]")
    box = dialog.bounding_box()
    for x, count in ((box["x"], 1), (box["x"] - 5, 0)):  # The border stands for a scroll bar.
        chat.page.mouse.click(x, box["y"] + 100)
        expect(dialog).to_have_count(count)


def test_the_view_follows_the_answer_until_the_user_scrolls_up(chat):
    scroller, arrow = chat.page.locator(".scroller"), chat.button("Go to the end")
    left = "(each) => each.scrollHeight - each.scrollTop - each.clientHeight"
    scroll = """(each, pixels) => new Promise((resolve) => {
        each.addEventListener("scroll", () => resolve(), { once: true });
        each.scrollTop -= pixels;
    })"""
    chat.send("Hi")
    write(chat, "a\n\n" * 50 + "Half")
    expect(chat.last).to_contain_text("Half")
    until(lambda: scroller.evaluate(left) < 1)
    scroller.evaluate(scroll, 40)
    expect(arrow).to_be_hidden()
    write(chat, "\n\nb" * 10)
    arrow.click()
    until(lambda: scroller.evaluate(left) < 1)


def test_a_rate_does_not_rise_from_nothing(chat):
    totals = (f"ingle_generated_tokens_total {n}000000\n" for n in itertools.count())
    chat.page.route("**/metrics", lambda route: route.fulfill(body=next(totals)))
    chat.button("Status").click()
    line = chat.page.get_by_label("Generation").locator("polyline")
    points = until(lambda: " " in (found := line.get_attribute("points")) and found)
    first, second, *_ = (point.split(",")[1] for point in points.split())
    assert first == second


def test_the_status_counts_computed_tokens_and_asks_for_a_key(chat):
    page, held = chat.page, []
    totals = 'ingle_prompt_tokens_total{m="a"} 50\ningle_cached_tokens_total{m="a"} 48\n'
    page.route("**/metrics", lambda route: route.fulfill(body=totals))
    chat.button("Status").click()
    page.get_by_text("2 prompt tokens computed").wait_for()

    def guard(route):
        if "authorization" in route.request.headers:
            route.fallback()
        else:
            route.fulfill(**REFUSAL)

    # The first of these lists is refused only after the key has been accepted.
    page.route("**/v1/models", guard)
    page.route("**/v1/models", lambda route: held.append(route), times=1)
    page.evaluate("dispatchEvent(new Event('focus'))")
    until(lambda: page.title() and held)
    page.route("**/metrics", guard)
    page.get_by_label("Key", exact=True).fill("sesame")
    expect(chat.banner).to_contain_text("needs a key")
    page.keyboard.press("Enter")
    expect(chat.banner).to_have_count(0)
    page.evaluate(
        """() => {
            const { json } = Response.prototype;
            Response.prototype.json = async function () {
                const body = await json.call(this);
                if (this.url.endsWith("models") && !this.ok) window.wasRefused = true;
                return body;
            };
        }"""
    )
    held[0].fulfill(**REFUSAL)
    page.wait_for_function("() => window.wasRefused")
    assert page.locator("dialog[open]").count() == chat.banner.count() == 0
