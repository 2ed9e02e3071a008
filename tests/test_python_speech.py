"""LLM.transcribe."""

import io

import pytest

from test_python import ingle, llm
from whispers import RATE, random_whisper, read_wav, transcribed, warble

__all__ = ["ingle", "llm"]  # fixtures
pytestmark = pytest.mark.slow  # Python cannot load a library that was built with a sanitizer


@pytest.fixture(scope="module")
def whisper(ingle):
    with ingle.LLM(random_whisper(), device="cpu") as model:
        yield model


def test_every_form_of_a_recording_is_heard_alike(whisper):
    path = warble(3)
    forms = [str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), (read_wav(path), RATE)]
    alone = whisper.transcribe(path, timestamps=True, language="de")
    assert whisper.transcribe(forms, timestamps=True, language="de") == [alone] * len(forms)
    assert (alone.language, alone.seconds) == ("de", 3)
    assert alone.format("srt") == transcribed(random_whisper(), path, "srt", language="de")


def test_progress_rises_to_the_whole_and_can_stop_the_work(whisper):
    seen = []
    whisper.transcribe(warble(30.2), on_progress=lambda *now: seen.append(now))
    assert len(seen) > 1 and seen == sorted(seen) and seen[-1] == (30.2, 30.2)
    with pytest.raises(ZeroDivisionError):
        whisper.transcribe(warble(30.2), on_progress=lambda *_: 1 / 0)


def test_mistakes_are_named(ingle, whisper, llm):
    with pytest.raises(ingle.NotFoundError) as caught:
        whisper.transcribe([warble(0.3), "absent.wav"])
    assert caught.value.index == 1
    with pytest.raises(ingle.ArgumentError, match="divide 16-bit"):
        whisper.transcribe((read_wav(warble(0.3)).astype("int16"), RATE))
    with pytest.raises(ingle.Error, match="transcri"):
        llm.transcribe(warble(0.3))
    with pytest.raises(ingle.Error, match="transcri"):
        whisper.generate("Hello")
