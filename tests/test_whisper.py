"""Whisper's transcripts against transformers', and `ingle transcribe`."""

import json
import math
import re
import shutil
import zlib

import numpy as np
import pytest

from support import INGLE, attempt, converse, output, slow_but_for
from terminal import Terminal
from whispers import (
    ENGLISH,
    RATE,
    TURBO,
    expected,
    random_whisper,
    read_wav,
    real_whisper,
    recording,
    segments_of,
    spoken,
    transcribed,
    warble,
    write_wav,
)

STORY = (
    "The old lighthouse keeper climbed the stairs every evening at seven.",
    "One night a storm came in from the west. When the sun rose, the boat was safe in the harbor, "
    "and the captain came to thank him.",
)
GERMAN = ("Guten Morgen. Ich möchte heute mit dem Zug nach Berlin fahren.", "de")
RANDOM = {
    "short": ({}, 3, {}),
    "long, with a prompt": ({}, 47.31, {"prompt": "Hello", "translate": True}),
    "just one window": ({}, 30, {"language": "de"}),
    "turbo": (TURBO, 30.2, {"language": "yue"}),
    "english": (ENGLISH, 0.3, {"prompt": "Hi"}),
}


def assert_alike(ours, theirs, tolerance):
    assert segments_of(ours) == theirs["segments"]
    assert ours["text"] == theirs["text"]
    no_speech = ours["segments"][0]["no_speech_prob"]
    assert no_speech == pytest.approx(theirs["no_speech"], rel=tolerance, abs=1e-8)
    assert ours["segments"][0]["avg_logprob"] == pytest.approx(theirs["logprob"], rel=tolerance)


@pytest.mark.parametrize("case", slow_but_for(RANDOM, ["short", "long, with a prompt"]))
def test_random_weights_give_transformers_tokens(case):
    changes, seconds, options = RANDOM[case]
    model, path = random_whisper(**changes), warble(seconds)
    ours = transcribed(model, path, device="cpu", **options)
    assert_alike(ours, expected(model, path, **options), 0.02)
    assert ours["duration"] == seconds


@pytest.mark.slow
def test_the_reference_is_closer_still():
    model, path = random_whisper(), warble(3)
    assert_alike(transcribed(model, path, device="reference"), expected(model, path), 1e-4)


@pytest.mark.slow
def test_a_long_recording_resumes_at_its_last_timestamp():
    def write(path):  # after a pause, the first window ends in mid-sentence
        before, after = (read_wav(spoken(part)) for part in STORY)
        write_wav(path, np.concatenate([before, np.zeros(23 * RATE - len(before)), after]))

    model, path = real_whisper(), recording(f"story-{len(str(STORY))}", write)
    ours = transcribed(model, path, device="cpu")
    assert_alike(ours, expected(model, path), 0.05)
    assert ours["language"] == "english" and "captain" in ours["text"]
    assert 0 < ours["segments"][-1]["seek"] < 3000
    first = "".join(it["text"] for it in ours["segments"] if it["seek"] == 0).strip().encode()
    ratio = len(first) / len(zlib.compress(first))
    assert ours["segments"][0]["compression_ratio"] == pytest.approx(ratio, rel=1e-5)


@pytest.mark.slow
def test_german_is_detected_with_quantized_weights():
    ours = transcribed(real_whisper(), spoken(*GERMAN), quantize="8")
    assert ours["language"] == "german" and "Berlin" in ours["text"]


@pytest.mark.slow
def test_a_terminal_shows_progress_and_ctrl_c_leaves_no_file(tmp_path):
    """On the reference, an hour takes minutes."""
    path = write_wav(tmp_path / "long.wav", np.zeros(3600 * 1000), 1000)
    words = [random_whisper(), path, "--device", "reference", "-o", tmp_path / "out.txt"]
    with Terminal("transcribe", *words) as terminal:
        terminal.expect("% ----------------")
        terminal.interrupt()
        assert terminal.finish()[0] == 130
    assert list(tmp_path.iterdir()) == [path]


def test_subtitles_have_the_segments_that_hold_text(tmp_path):
    model, path = random_whisper(), warble(3)
    segments = [it for it in transcribed(model, path)["segments"] if it["text"].strip()]
    assert segments
    output(INGLE, "transcribe", path, "-m", model, "-o", tmp_path / "out.SRT")
    cues = (tmp_path / "out.SRT").read_text().split("\n\n")
    vtt = transcribed(model, path, "vtt").split("\n\n")
    assert cues.pop() == vtt.pop() == "" and vtt.pop(0) == "WEBVTT"
    for number, (it, cue, other) in enumerate(zip(segments, cues, vtt, strict=True), 1):
        times = f"00:00:{it['start']:06.3f} --> 00:00:{it['end']:06.3f}"
        text = it["text"].strip()
        assert cue == f"{number}\n{times.replace('.', ',')}\n{text}"
        escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        assert other == f"{times}\n{escaped}"


def test_any_allocation_may_fail(tmp_path):
    model, path = random_whisper(), shutil.copy(warble(0.3), tmp_path)
    assert converse("audio_driver", [{"path": path, "model": str(model)}]) == [{}]
    wanted = transcribed(model, path, device="cpu", prompt="Hi")
    assert json.loads((tmp_path / "sound.wav.out").read_text()) == wanted


def test_a_pipe_is_read_as_a_file_is():
    model, path = random_whisper(), warble(3)
    piped = output(INGLE, "transcribe", model, "-", "-f", "json", stdin=path.read_bytes())
    text = expected(model, path, timestamps=False)["text"]
    assert json.loads(piped) == {"text": text, "usage": {"type": "duration", "seconds": 3}}


@pytest.mark.slow
def test_sampling_follows_its_seed():
    def sample(seed, temperature=1):
        return transcribed(random_whisper(), warble(3), temperature=temperature, seed=seed)

    first = sample(1)
    assert sample(1) == first and segments_of(sample(2)) != segments_of(first)
    cold = sample(1, 1e-6)
    assert segments_of(cold) == expected(random_whisper(), warble(3))["segments"]
    assert -math.inf < first["segments"][0]["avg_logprob"] < cold["segments"][0]["avg_logprob"]


@pytest.mark.slow
def test_languages_and_prompts_are_read_as_people_write_them():
    def hear(**options):
        return transcribed(random_whisper(), warble(3), **options)

    assert hear(language="de") == hear(language="German") == hear(language="DE-at")
    assert hear(prompt="abcdefghijklmno") != hear(prompt="Xbcdefghijklmno")
    assert hear(prompt="abcdefghijklmnop") == hear(prompt="\ufeff Xbcdefghijklmnop\r\n")
    assert hear(prompt="<|startoftranscript|>") == hear(prompt="toftranscript|>".rjust(20, "x"))


@pytest.mark.parametrize(
    "words, message",
    [
        ("transcribe MODEL SOUND -l Klingon", "knows no such language"),
        ("transcribe MODEL SOUND -l fr", "does not know french"),
        ("transcribe ENGLISH SOUND --translate", "knows only English"),
        ("transcribe MODEL SOUND -f doc", "--format takes"),
        ("transcribe MODEL absent.wav", "cannot open absent.wav"),
        ("transcribe MODEL SOUND -o SOUND", "would overwrite the recording"),
        ("transcribe SOUND SOUND", "name one recording"),
        ("transcribe shape:qwen3-0.6b SOUND", "Whisper|transcri"),
        ("run MODEL Hello", "transcri"),
        ("quantize MODEL --output OUT", "only transcribes"),
    ],
)
def test_mistakes_are_named(words, message, tmp_path):
    paths = {"MODEL": random_whisper(), "ENGLISH": random_whisper(**ENGLISH), "SOUND": warble(3)}
    paths["OUT"] = tmp_path / "out"
    done = attempt(INGLE, *(paths.get(word, word) for word in words.split()))
    assert done.returncode in (1, 2) and re.search(message, done.stderr), done.stderr
