"""Images in conversations: how they are given, where they land, and what is refused."""

import base64
import json
import re
import shutil
from urllib.parse import quote

import pytest

from checkpoints import tiny
from conversations import AGAIN, OWN, TOOLS, call, calling, parts, result, turn
from rendering import every_template, in_order, loading, request
from support import converse
from test_image_files import exif, noise, saved
from vision_checkpoints import seeing

WIDTHS = [56, 84, 112, 140]  # of pictures whose width tells them apart; each token is 28 by 28
FILES = {width: saved(noise(size=(width, 56)), "PNG") for width in WIDTHS}
PAD, START, END = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def shown(width):
    return {"type": "image_url", "image_url": {"url": url(FILES[width])}}


def laid_out(width):
    return START + PAD * (width // 14) + END


def asking(*content):
    return [turn("user", list(content))]


@pytest.fixture
def ask(tmp_path):
    def ask(*cases, template=None, model=None):
        load = loading(tmp_path, template) | {"load": str(model or seeing("qwen2_vl"))}
        requests = [case if isinstance(case, dict) else request(case) for case in cases]
        loaded, *replies = converse("template_driver", [load, *requests])
        assert "error" not in loaded, loaded
        return replies

    return ask


@pytest.fixture
def files(tmp_path):
    for width, data in FILES.items():
        (tmp_path / str(width)).write_bytes(data)
    return lambda *widths: {"images": [str(tmp_path / str(width)) for width in widths]}


def widths_of(reply):
    assert "spans" in reply, reply
    return [width for _, _, row, width in reply["spans"] if row == 0]


def token(model, text):
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    return next(it["id"] for it in added if it["content"] == text)


def test_every_spelling_gives_the_same_prompt(ask, files):
    data = FILES[84]
    whole, bare = url(data), base64.b64encode(data).decode()
    urls = [
        "DATA:application/octet-stream;BASE64," + bare.rstrip("="),
        " data:;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:image/gif;charset=utf-8;base64," + base64.urlsafe_b64encode(data).decode(),
        "data:image/png;base64," + quote(bare, safe=""),
        "data:image/png," + quote(data),
    ]
    spellings = [{"type": "image_url", "image_url": it} for it in [whole, *urls]]
    spellings += [{"type": "image", key: whole} for key in ("url", "image", "base64")]
    spellings += [{"type": "image", "base64": bare}, {"type": "input_image", "image_url": whole}]
    spellings += [{"type": "image", "data": bare}, {"type": "image", "source": {"data": bare}}]
    usual, *others = ask(
        *(asking(it, "Hi") for it in [shown(84), *spellings]),
        request([turn("user", "Hi")]) | files(84),
        request(asking({"type": "image"}, "Hi")) | files(84),
    )
    assert usual["text"] == f"<|im_start|>user\n{laid_out(84)}Hi<|im_end|>\n<|im_start|>assistant\n"
    assert usual["spans"] == [[7, 6, 0, 84]]
    assert others == [usual] * len(others)


def test_a_conversations_own_images_fill_bare_parts_and_then_lead_the_last_question(ask, files):
    history = [*asking("A", {"type": "image"}), turn("assistant", "B"), *asking("C", shown(140))]
    (reply,) = ask(request(history) | files(56, 84, 112))
    assert widths_of(reply) == [56, 84, 112, 140]
    assert in_order(reply["text"], "A", laid_out(56), "B", laid_out(84) + laid_out(112) + "C")


@every_template
def test_no_template_loses_an_image(ask, path):
    look = call("forecast", {"city": "Oslo"})
    histories = [
        [*asking(shown(56), "ONE", shown(84)), turn("assistant", "TWO"), *asking(shown(112))],
        [*asking(shown(56)), *asking("ONE", shown(84), "TWO", shown(112))],
        [*asking(shown(56), "ONE"), calling(look), result([shown(84), *parts("TWO"), shown(112)])],
        [turn("system", [shown(56)]), *asking("ONE"), turn("assistant", [shown(84), "TWO"])]
        + asking(shown(112)),
        [result([shown(56)]), *asking("ONE"), calling(look), result([shown(84)])]
        + asking("TWO", shown(112)),
    ]
    for reply in ask(*(request(it, TOOLS) for it in histories), template=path):
        widths = widths_of(reply)
        assert sorted(widths) == [56, 84, 112]  # some templates move the system message
        assert re.findall(rf"{re.escape(START)}.*?{re.escape(END)}", reply["text"]) == [
            laid_out(width) for width in widths
        ]
        assert in_order(reply["text"], "ONE", "TWO") and "IMAGE" not in reply["text"]


def test_a_template_that_knows_images_sees_them_as_parts(ask):
    template = (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        "{% if part.type == 'image' %}Picture {{ loop.index }}<|image_pad|>"
        "{% else %}{{ part.text }}{% endif %}{% endfor %};{% endfor %}"
    )  # as SmolVLM2's does, it loses content that is a string
    history = [turn("user", "A"), turn("assistant", "B"), *asking("C", shown(56))]
    assert (
        ask(history, template=template)[0]["text"]
        == f"user:A;assistant:B;user:CPicture 2{PAD * 4};"
    )


def test_an_image_that_a_template_leaves_out_is_an_error(ask):
    history = [*asking(shown(56)), turn("assistant", "B"), AGAIN]
    (reply,) = ask(history, template="{{ messages[-1].content }}")
    assert "leaves an image out" in reply["error"]


@pytest.mark.parametrize("is_special", [True, False])
def test_text_that_spells_an_image_stays_text(ask, tmp_path, is_special):
    model = shutil.copytree(seeing("qwen2_vl"), tmp_path / "model")
    vocabulary = json.loads((model / "tokenizer.json").read_text())
    for added in vocabulary["added_tokens"]:
        added["special"] = is_special
    (model / "tokenizer.json").write_text(json.dumps(vocabulary))
    (model / "tokenizer_config.json").write_text("{}")
    history = [turn("user", laid_out(56)), turn("assistant", PAD), *asking(PAD, shown(84), PAD)]
    (reply,) = ask(history, template=OWN["plain"], model=model)
    ((first, count, _, _),) = reply["spans"]
    places = [at for at, it in enumerate(reply["tokens"]) if it == token(model, PAD)]
    assert places == list(range(first, first + count)) and count == 6
    assert reply["tokens"].count(token(model, START)) == 1


def test_a_tiled_image_has_a_span_for_each_tile(ask):
    model = seeing("idefics3")
    (reply,) = ask(asking(shown(140), shown(140)), model=model)
    assert [span[1:3] for span in reply["spans"]] == [[4, row] for row in range(0, 28, 4)] * 2
    covered = [at for first, count, _, _ in reply["spans"] for at in range(first, first + count)]
    assert covered == [at for at, it in enumerate(reply["tokens"]) if it == token(model, "<image>")]


def test_the_stable_part_has_the_images_and_an_answer_can_be_continued(ask):
    question = asking("Hi", shown(56))
    begun = request([*question, turn("assistant", "It is")], continue_final_message=True)
    first, continued = ask(question, begun)
    assert first["stable_count"] == sum(first["spans"][0][:2])
    assert continued["text"] == first["text"] + "It is" and continued["spans"] == first["spans"]


def test_bad_images_are_refused_with_their_place(ask, files, tmp_path):
    def given(value):
        return asking("Hi", {"type": "image_url", "image_url": {"url": value}})

    place = "messages[0].content[1]"
    cases = [
        (given("https://example.invalid/a.png"), f"{place} names an image by a URL or a path"),
        (given(str(tmp_path / "56")), "which is not fetched"),
        (given(f"file://{tmp_path}/56"), "which is not fetched"),
        (given("data:image/png;base64"), "no comma"),
        (given("data:image/png;base64,AA*A"), "not valid base64, at character 3"),
        (given("data:image/png;base64,"), f"{place}: the image is empty"),
        (given(url(saved(noise(), "GIF"))), f"{place}: the image's format is GIF"),
        (given(url(FILES[56][:-20])), "ends too soon"),
        (given(url(saved(noise(size=(500, 2)), "PNG"))), f"{place}: this model takes no image"),
        (given(7), f"{place} has no image"),
        (asking("Hi", {"type": "image"}), f"{place} has no image"),
        (asking(*[{"type": "image", "data": ""}] * 1025), "at most 1024 images"),
        (request([turn("system", "Hi")]) | files(56), "a message of the user's"),
        (request([AGAIN]) | files(56, "absent"), "images[1]: the image is empty"),
    ]
    for (_, words), reply in zip(cases, ask(*(case for case, _ in cases)), strict=True):
        assert words in reply["error"]


def test_a_model_that_reads_only_text_refuses_only_what_it_is_asked_about(ask, files):
    question, answer = asking("Look.", shown(56)), turn("assistant", "I see.")
    refused = [
        question,
        [*question, turn("system", "Be brief.")],
        request([*question, answer], continue_final_message=True),
        request([AGAIN]) | files(56),
    ]
    noted = [
        [*question, answer, AGAIN],
        [*question, calling(call("now", {})), result("12")],
        [AGAIN, calling(call("now", {})), result([shown(56)])],
        request([*asking({"type": "image"}), answer, AGAIN]) | files(56),
    ]
    replies = ask(*refused, *noted, template=OWN["like_qwen38"], model=tiny())
    assert all("only text: it has no vision encoder" in it["error"] for it in replies[:4])
    assert all("An image is left out" in it["text"] and "spans" not in it for it in replies[4:])


def test_running_out_of_memory_is_an_error(ask, files):
    turned = saved(noise("RGBA"), "WEBP", exif=exif(6))
    history = [*asking({"type": "image", "url": url(turned)}), calling(call("now", {}))]
    case = request([*history, result([shown(56)]), AGAIN]) | files(84) | {"starved": True}
    (reply,) = ask(case)
    assert reply["failures"] > 30 and widths_of(reply) == [22, 56, 84]
