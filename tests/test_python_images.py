"""The Python package's images, and its batches."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from test_image_files import FILES, exif, noise, saved
from test_image_prompts import url
from test_python import ingle, llm
from vision_checkpoints import seeing

__all__ = ["ingle", "llm"]  # fixtures
pytestmark = pytest.mark.slow  # Python cannot load a library that was built with a sanitizer


@pytest.fixture(scope="module")
def sees(ingle):
    """What the model makes of a question with these parts."""
    params = ingle.SamplingParams(temperature=0, max_tokens=1, logprobs=3)
    with ingle.LLM(seeing("qwen2_vl"), threads=1, device="cpu") as model:
        yield lambda *parts: model.chat([{"role": "user", "content": parts}], params).logprobs


def test_every_form_of_an_image_is_seen_alike(sees, tmp_path):
    picture, path = noise(), tmp_path / "a b.png"
    picture.save(path)
    data = path.read_bytes()
    forms = [picture, path, data, bytearray(data), np.asarray(picture)]
    forms += [
        {"type": "image", "image": it} for it in [*forms, str(path), path.as_uri(), url(data)]
    ]
    forms += [{"type": "image", "path": str(path)}, {"type": "image_pil", "image_pil": picture}]
    forms += [{"image_url": url(data)}, {"type": "image_url", "image_url": {"url": path}}]
    expected = sees("A", {"type": "image_url", "image_url": {"url": url(data)}}, "B")
    assert expected != sees("A", noise(seed=1), "B")
    assert [sees("A", form, "B") for form in forms] == [expected] * len(forms)


def test_a_pil_image_is_seen_as_its_file_is(sees):
    files = [saved(noise(), "JPEG", exif=exif(6)), saved(noise("I;16"), "PNG")]
    for data in files + [FILES[it] for it in ["jpeg-cmyk", "png-palette-alpha", "webp-alpha"]]:
        assert sees(Image.open(io.BytesIO(data))) == sees(data)


def test_bad_images_say_why(ingle, sees, tmp_path):
    noise().save(tmp_path / "a.png")
    for part, words in [
        (tmp_path / "b.png", "cannot read the image .*b.png"),
        ({"type": "image_url", "image_url": {"url": str(tmp_path / "a.png")}}, "not fetched"),
        ({"type": "image", "url": "https://example.invalid/a.png"}, "not fetched"),
        ({"type": "image"}, "not NoneType"),
        (np.zeros((4, 4, 3)), "must be uint8"),
        (saved(noise(), "BMP"), "format is BMP"),
    ]:
        with pytest.raises(ingle.Error, match=words):
            sees(part)


def test_an_error_in_a_batch_names_its_prompt(ingle, llm):
    with pytest.raises(ingle.ContextError, match="^the prompt at index 2: ") as caught:
        llm.generate(["a", "b", "c" * 9000])
    assert caught.value.index == 2
    with pytest.raises(ingle.ArgumentError, match=r"index 1: messages\[0\].role"):
        llm.chat(["Ping", [{"content": "Ping"}]])
    with pytest.raises(ingle.ContextError, match="^(?!the prompt at)"):
        llm.generate("c" * 9000)


@pytest.mark.parametrize("is_terminal, wanted", [(True, True), (True, False), (False, True)])
def test_a_batch_shows_its_progress_on_a_terminal(ingle, llm, monkeypatch, is_terminal, wanted):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    llm.chat("Ping")
    assert not screen.getvalue()
    params = [ingle.SamplingParams(temperature=0, priority=-at) for at in range(3)]
    outputs = llm.chat(["Ping", "21", "Ping"], params, progress=wanted)
    assert [it.text for it in outputs] == ["Pöng.", "Warm.", "Pöng."]
    shown = screen.getvalue()
    assert "3 of 3 prompts" in shown and shown[-1] == "\n" if is_terminal and wanted else not shown
