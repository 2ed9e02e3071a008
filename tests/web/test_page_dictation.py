"""The page's microphone, with the server's Whisper. Chromium plays a file as its microphone."""

import io
import wave

import numpy as np
import pytest
from playwright.sync_api import expect

import chromium
from chat_page import Chat
from puppets import asked, puppet
from serving import serve
from support import INGLE, output
from whispers import real_whisper, spoken

# Counts what has been recorded, so that the test need not go by a clock.
SPY = """{
    const start = MediaRecorder.prototype.start;
    window.pieces = 0;
    MediaRecorder.prototype.start = function (ms) {
        this.addEventListener("dataavailable", ({ data }) => (window.pieces += data.size > 0));
        start.call(this, ms);
    };
    const send = fetch;
    window.fetch = async (url, request) => {
        if (request?.body instanceof FormData) window.sent = await request.body.get("file").bytes();
        return send(url, request);
    };
}"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    whisper = real_whisper()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    output(INGLE, "link", whisper, "ear")
    output(INGLE, "link", puppet({asked(): "Hello."}), "mouth")
    with serve(None, "--device", "cpu", "--threads", 2) as running:
        yield running


def test_speech_is_written_down_by_the_server(playwright, server):
    sound = spoken("Hello world, how are you today?")
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={sound}"]
    with (
        chromium.launch(playwright, *chromium.LEAN, *flags) as browser,
        chromium.profile(browser, permissions=["microphone"]) as profile,
    ):
        page = profile.new_page()
        page.add_init_script(SPY)
        chat = Chat(page, server.url)
        picker = page.get_by_label("Model", exact=True)
        expect(picker).to_have_value("mouth")
        expect(picker.locator("optgroup[disabled][label='For transcribing']")).to_have_text("ear")
        chat.input.fill("Note:")
        chat.button("Dictate").click()
        page.wait_for_function("() => pieces >= 14")
        expect(chat.button("Dictate")).to_have_attribute("aria-pressed", "true")
        with page.expect_response("**/v1/audio/transcriptions") as reply:
            chat.input.press("Enter")
        # Which words come depends on whether the machine kept up with the sound.
        expect(chat.input).to_have_value(f"Note: {reply.value.json()['text'].strip()}".strip())
        with wave.open(io.BytesIO(bytes(page.evaluate("[...sent]")))) as sent:
            assert (sent.getnchannels(), sent.getframerate()) == (1, 16000)
            assert np.frombuffer(sent.readframes(sent.getnframes()), np.int16).max() > 1000
        expect(chat.questions).to_have_count(0)
        expect(chat.button("Dictate")).to_have_attribute("aria-pressed", "false")


def test_a_microphone_that_is_refused_says_so(page, server):
    chat = Chat(page, server.url)
    chat.button("Dictate").click()
    expect(chat.toast).to_contain_text("microphone")
    expect(chat.button("Dictate")).to_have_attribute("aria-pressed", "false")
