"""/v1/audio/transcriptions and /v1/audio/translations."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from serving import CHAT, RUNNING, WAITING, error_of, read_reply, serve, small, until, user
from support import INGLE, output
from whispers import FORM, PATH, form, random_whisper, segments_of, transcribed, warble


@pytest.fixture(scope="module")
def server():
    with serve(random_whisper(), "--device", "cpu", "--max-num-seqs", 3) as running:
        yield running


@contextlib.contextmanager
def audio_of(server, key="none"):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0) as client:
        yield client.audio


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK marks one overload of translations
def test_the_sdk_gets_every_format(server):
    model, asked = random_whisper(), {"model": "whisper-1", "file": warble(3)}
    with audio_of(server) as audio:
        reply = audio.transcriptions.create(**asked)
        assert reply.text + "\n" == transcribed(model, warble(3), "text", device="cpu")
        assert reply.usage.seconds == 3
        for name in "text", "srt", "vtt":
            reply = audio.transcriptions.create(**asked, response_format=name)
            assert reply == transcribed(model, warble(3), name, device="cpu")
        asked |= {"response_format": "verbose_json", "prompt": "Hi"}
        reply = audio.transcriptions.create(
            **asked, language="de", timestamp_granularities=["segment"]
        )
        wanted = transcribed(model, warble(3), device="cpu", prompt="Hi", language="de")
        assert type(reply).model_validate(reply.to_dict()).to_dict() == wanted
        wanted = transcribed(model, warble(3), device="cpu", prompt="Hi", translate=True)
        assert json.loads(audio.translations.with_raw_response.create(**asked).text) == wanted


@pytest.mark.threads
def test_a_stream_adds_up_to_the_text(server):
    with audio_of(server) as audio:
        *deltas, done = audio.transcriptions.create(model="any", file=warble(30.2), stream=True)
    assert done.type == "transcript.text.done" and len(deltas) > 1
    assert "".join(event.delta for event in deltas) == done.text


@pytest.mark.threads
def test_requests_in_a_batch_get_what_they_get_alone(server):
    sound = warble(3).read_bytes()
    bodies = [form(file=sound, response_format="verbose_json", prompt="a" * n) for n in range(4)]

    def ask(body):
        return server.ask(PATH, body, **FORM).data

    alone = list(map(ask, bodies))
    assert len({json.dumps(segments_of(reply)) for reply in alone}) > 1
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(ask, bodies)) == alone
    server.at_rest()


@pytest.mark.parametrize(
    "fields, param, words",
    [
        ({"file": None}, "file", "must be given"),
        ({"file": b""}, "file", "is empty"),
        ({"file": b"#EXTM3U\n" * 9}, "file", "no format that ingle knows"),
        ({"language": "xx"}, "language", "no such language"),
        ({"prompt": b"\xff"}, "prompt", "UTF-8"),
        ({"temperature": "nan"}, "temperature", "from 0 to 2"),
        ({"response_format": "diarized_json"}, "response_format", "must be json"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities", "does not time words"),
        ({"stream": "true", "response_format": "srt"}, "stream", "json or text"),
    ],
)
def test_a_bad_field_is_named(server, fields, param, words):
    fields = {"file": warble(0.3).read_bytes()} | fields
    body = form(**{name: value for name, value in fields.items() if value is not None})
    error = error_of(server.ask(PATH, body, **FORM), 400)
    assert error.param == param and words in error.message


@pytest.mark.parametrize(
    "body, headers, words",
    [
        ({"file": "x"}, {"Content_Type": "application/json"}, "must be multipart/form-data"),
        (form(file="x"), {"Content_Type": "multipart/form-data"}, "has no boundary"),
        (form(file="x")[:-8], FORM, "ends before its last boundary"),
        (form(**{f"a{i}": "" for i in range(257)}), FORM, "limit of 256 fields"),
    ],
    ids=["json", "no boundary", "cut", "many"],
)
def test_a_bad_form_is_explained(server, body, headers, words):
    assert words in error_of(server.ask(PATH, body, **headers), 400).message


def test_a_whisper_does_not_chat(server):
    assert "transcri" in server.refusal(CHAT, messages=user("Hello")).message


def test_a_client_that_leaves_frees_its_place():
    """On the reference, an hour of this takes many minutes."""
    sound = bytearray(warble(3).read_bytes()[:44] + bytes(2 * 3600 * 1000))
    sound[24:32] = (1000).to_bytes(4, "little") + (2000).to_bytes(4, "little")
    sound[4:8] = sound[40:44] = b"\xff" * 4
    with serve(random_whisper(), "--device", "reference", "--max-num-seqs", 1) as server:
        with server.send(PATH, form(file=bytes(sound)), **FORM):
            server.when(lambda now: now[RUNNING] + now[WAITING] == 1)
        until(lambda: " 499 " in server.log())
        server.at_rest()


@pytest.mark.slow
def test_keys_are_charged_and_the_model_is_found_by_its_kind(tmp_path):
    home = {"INGLE_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    output(INGLE, "link", random_whisper(), "ears", env=home)
    output(INGLE, "link", small(), "mouth", env=home)
    made = output(INGLE, "keys", "create", "ann", "--tokens-per-day", 1000, "--json", env=home)
    key, body = json.loads(made)["key"], form(file=warble(3).read_bytes(), model="whisper-1")
    with serve(None, "--device", "cpu", "--keys", env=home) as server:
        error_of(server.ask(PATH, body, **FORM), 401)
        server.headers = FORM | {"Authorization": f"Bearer {key}"}
        wrong = error_of(server.ask(PATH, form(file=b"x", model="mouth")), 400)
        assert "mouth" in wrong.message
        with server.send(PATH, body) as connection:
            assert read_reply(connection).status == 200
        error_of(server.ask(PATH, body), 429)
