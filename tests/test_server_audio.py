"""Audio in conversations: in every protocol, on the command line and from Python."""

import base64
import functools
import http.server
import json
import threading

import numpy as np
import pytest

from hearing import RATE, audio_part, encoded, hearing, sound, wav
from puppets import asked, puppet
from serving import CHAT, serve
from support import INGLE, attempt, output
from test_python import ingle
from test_terminal_images import BRIEF, start

__all__ = ["ingle", "start"]  # fixtures
SOUND = sound(RATE)
QUESTION = {"type": "text", "text": "What?"}
GREEDY = {"temperature": 0, "max_tokens": 4}
ENCODED = "ingle_encoded_audio_total"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    (folder / "a.wav").write_bytes(wav(SOUND))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.05]).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.fixture(scope="module")
def server(host):
    flags = ["--device", "cpu", "--threads", 1, "--allowed-media-domains", host]
    with serve(hearing("gemma4"), *flags, env={"NO_PROXY": "127.0.0.1"}) as running:
        yield running


def asking(*parts):
    return [{"role": "user", "content": [QUESTION, *parts]}]


def answer(server, *parts):
    reply = server.post(CHAT, messages=asking(*parts), logprobs=True, **GREEDY)
    scores = [it["logprob"] for it in reply["choices"][0]["logprobs"]["content"]]
    return scores, reply["usage"]


def url_part(url):
    return {"type": "audio_url", "audio_url": {"url": url}}


def test_every_spelling_is_heard_alike_and_encoded_once(server, host):
    assert server.ask("/v1/models").data["data"][0]["hears_audio"]
    before = server.metrics()[ENCODED]
    scores, usage = answer(server, audio_part(SOUND))
    assert usage["prompt_tokens"] == answer(server)[1]["prompt_tokens"] + 25 + 2
    for url in (f"data:audio/wav;base64,{encoded(SOUND)}", f"http://{host}/a.wav"):
        again, reused = answer(server, url_part(url))
        assert again == scores and reused["prompt_tokens_details"]["cached_tokens"] >= 32
    content = [{"type": "input_text", "text": "What?"}, audio_part(SOUND)]
    reply = server.post(
        "/v1/responses", input=[{"role": "user", "content": content}], max_output_tokens=16
    )
    assert reply["usage"]["input_tokens"] == usage["prompt_tokens"]
    turn = {"role": "user", "content": "What?", "images": [encoded(SOUND)]}
    reply = server.post("/api/chat", messages=[turn], stream=False, options={"num_predict": 1})
    assert reply["prompt_eval_count"] == usage["prompt_tokens"]
    assert server.metrics()[ENCODED] == before + 1

    other = SOUND.copy()
    other[4000] += 3000
    different, fresh = answer(server, audio_part(other))
    assert different != scores and fresh["prompt_tokens_details"]["cached_tokens"] < 16


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (lambda: audio_part(sound(100)), "too short"),
        (lambda: audio_part(np.zeros(30 * RATE + 1, np.int16)), "limit of 30 seconds"),
        (lambda: {"type": "input_audio", "input_audio": {"data": "?"}}, "base64"),
        (lambda: {"type": "input_audio", "input_audio": {"data": ""}}, "empty"),
        (lambda: {"type": "input_audio", "input_audio": {}}, "has no audio"),
        (lambda: url_part("data:;base64," + base64.b64encode(b"x" * 99).decode()), "WAV"),
        (lambda: url_part("a.wav"), "reads no files"),
    ],
)
def test_what_cannot_be_heard_is_named(server, part, words):
    message = server.refusal(CHAT, messages=asking(part())).message
    assert message.startswith("messages[0].content[1]") and words in message


def test_a_user_cannot_spell_the_placeholder(server):
    text = {"type": "text", "text": "<|audio|>"}
    plain = answer(server, audio_part(SOUND[:999]))[1]["prompt_tokens"]
    assert answer(server, text, audio_part(SOUND[:999]))[1]["prompt_tokens"] >= plain + 9


def test_a_model_that_cannot_hear_says_so(tmp_path):
    deaf = puppet({asked(): "Hello."})
    with serve(deaf, "--device", "cpu") as running:
        turns = asking(audio_part(SOUND))
        assert "cannot hear" in running.refusal(CHAT, messages=turns).message
        turns += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Who?"}]
        assert "left out" in running.post("/apply-template", messages=turns)["prompt"]
    (tmp_path / "a.wav").write_bytes(wav(SOUND))
    assert "cannot hear" in attempt(INGLE, "run", deaf, "Hi", "--audio", tmp_path / "a.wav").stderr


def test_the_command_line_answers_as_the_server_does(server, tmp_path):
    (tmp_path / "a").write_bytes(wav(SOUND[:7000]))
    body = {"temperature": 0, "max_tokens": 12, "messages": asking(audio_part(SOUND[:7000]))}
    flags = ["--device", "cpu", "--temperature", 0, "--max-tokens", 12, "--audio", tmp_path / "a"]
    said = server.post(CHAT, **body)["choices"][0]["message"]["content"]
    assert (
        said.strip()
        and output(INGLE, "run", hearing("gemma4"), "What?", *flags).strip() == said.strip()
    )


def test_the_terminal_chat_attaches_saves_and_loads_recordings(start, tmp_path):
    (tmp_path / "a b.wav").write_bytes(wav(SOUND))
    chat = start(hearing("gemma4"), *BRIEF)
    assert "Attached the recording" in chat.say("/audio 'a b.wav' What?")
    assert "Attached the recording" in chat.say(f"What? '{tmp_path}/a b.wav'")
    assert "Saved" in chat.say("/save saved")
    saved = json.loads((tmp_path / "saved").read_text())["messages"]
    assert saved[::2] == asking(audio_part(SOUND)) * 2
    assert "Loaded" in chat.say("/load saved")


@pytest.mark.slow  # Python cannot load a library that was built with a sanitizer
def test_every_form_of_audio_in_python(ingle, tmp_path):
    path, samples = tmp_path / "a.wav", SOUND / np.float32(32768)
    path.write_bytes(wav(SOUND))
    params = ingle.SamplingParams(temperature=0, max_tokens=1, logprobs=3)
    values = [str(path), samples, (samples, RATE), {"array": samples, "sampling_rate": RATE}]
    with ingle.LLM(hearing("gemma4"), threads=1, device="cpu") as model:
        first = model.chat(asking(audio_part(SOUND)), params).logprobs
        assert first != model.chat(asking(), params).logprobs
        for part in [path, wav(SOUND), *({"type": "audio", "audio": it} for it in values)]:
            assert model.chat(asking(part), params).logprobs == first
        with pytest.raises(ingle.ArgumentError, match="array of floats"):
            model.chat(asking({"type": "audio", "audio": SOUND}), params)
