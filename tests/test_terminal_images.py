"""Images in `ingle run` and `ingle batch`."""

import base64
import io
import json
import re
import shlex
from contextlib import ExitStack

import pytest

from puppets import asked, puppet
from seeing import QUESTION, WORD, data_url, picture, seeing_model
from serving import serve
from support import INGLE, attempt, output
from test_chat_terminal import PROMPT, Chat, paste
from vision_checkpoints import seeing

BRIEF = ["--temperature", 0, "--max-tokens", 6, "-t", 1]


def swatch(colour, kind="PNG"):
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (24, 16), colour).save(file, kind)
    return file.getvalue()


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = {"XDG_STATE_HOME": str(tmp_path / "state"), "EDITRC": "/dev/null", "HOME": str(tmp_path)}
    with ExitStack() as stack:

        def start_chat(model, *flags):
            chat = stack.enter_context(Chat("run", model, *flags, env=env, columns=400))
            chat.expect(PROMPT)
            return chat

        yield start_chat


def sent(chat, folder):
    """Each of the user's messages, as its text and its images' bytes."""
    assert "Saved" in chat.say("/save --overwrite saved")
    found = []
    for message in json.loads((folder / "saved").read_text())["messages"][::2]:
        content = message["content"]
        *images, last = [{"text": content}] if isinstance(content, str) else content
        urls = [part["image_url"]["url"] for part in images]
        found.append((last["text"], [base64.b64decode(url.split(",")[1]) for url in urls]))
    return found


def test_paths_as_terminals_write_them(start, tmp_path):
    red, blue = swatch("red"), swatch("blue", "JPEG")
    odd, bare = tmp_path / "it's (1)\u202fé.PNG", tmp_path / "bare"
    odd.write_bytes(red)
    bare.write_bytes(blue)
    escaped = "".join("\\" + it if it in " '()" else it for it in str(odd))
    chat = start(seeing(), *BRIEF)
    typed = [
        (f"{shlex.quote(str(odd))} What?", "What?", [red]),
        (f'What is"{odd}"?', "What is?", [red]),
        (
            f"Is {paste(escaped)} like {bare} or /no/such.png",
            "Is like or /no/such.png",
            [red, blue],
        ),
        (f"See {odd.as_uri()}.", "See.", [red]),
        (f"See ~/{odd.name}, here", "See, here", [red]),
        (f"/image {odd.name} Well?", "Well?", [red]),
    ]
    for keys, text, images in typed:
        assert ("There is no file" in chat.say(keys)) == ("/no/such.png" in text)
        assert sent(chat, tmp_path) == [(text, images)]
        chat.say("/undo")


def test_images_wait_for_a_message_and_outlast_the_chat(start, tmp_path):
    images = [swatch(colour) for colour in ["red", "green", "blue"]]
    for number, data in enumerate(images):
        (tmp_path / f"{number}.png").write_bytes(data)
    (tmp_path / "old.gif").write_bytes(swatch("red", "GIF"))
    (tmp_path / "cut.png").write_bytes(images[0][:50])
    chat = start(seeing(), *BRIEF, "--image", "0.png")
    chat.say("/image 1.png")
    assert "GIF" in chat.say("/image old.gif").partition("ingle: ")[2]
    assert "ingle: ./cut.png" in chat.say("Is ./1.png like ./cut.png")
    assert "Now type your message" in chat.say(f"{tmp_path}/2.png ")
    chat.say("Which?")
    assert sent(chat, tmp_path) == [("Which?", images)]
    later = start(seeing(), *BRIEF)
    later.say("/load saved")
    answers = [re.match(r".*prompt \d+", it.say("And?"), re.S)[0] for it in (chat, later)]
    assert answers[0] == answers[1]
    assert sent(later, tmp_path) == [("Which?", images), ("And?", [])]
    chat.say(f"/model {puppet({asked(): 'Fine.'})}")  # for which they become notes
    assert "Fine." in chat.say("So?")


def test_run_and_batch_show_the_model_what_the_server_does(tmp_path):
    files = {tmp_path / "a": swatch("red"), tmp_path / "b": swatch("blue", "WEBP")}
    for path, data in files.items():
        path.write_bytes(data)
    parts = [{"type": "image_url", "image_url": {"url": data_url(it)}} for it in files.values()]
    bodies = [
        {"messages": [{"role": "user", "content": [*it, {"type": "text", "text": "Hm?"}]}]}
        | {"logprobs": True}
        for it in (parts, parts[::-1])
    ]
    with serve(seeing(), *BRIEF) as server:
        replies = [server.post("/v1/chat/completions", **body) for body in bodies]
    assert replies[0]["choices"] != replies[1]["choices"]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, bodies)))
    output(INGLE, "batch", tmp_path / "in", "-o", tmp_path / "out", "-m", seeing(), *BRIEF)
    results = [json.loads(it)["response"] for it in (tmp_path / "out").read_bytes().splitlines()]
    assert [it["body"]["choices"] for it in results] == [it["choices"] for it in replies]
    flags = [word for path in files for word in ("--image", path)]
    done = attempt(INGLE, "run", seeing(), "Hm?", *flags, *BRIEF)
    assert done.stdout.decode().strip() == replies[0]["choices"][0]["message"]["content"].strip()
    assert f"prompt {replies[0]['usage']['prompt_tokens']} tokens" in done.stderr
    done = attempt(INGLE, "run", seeing(), f"What is {tmp_path}/a", *BRIEF)
    assert f"only the name of {tmp_path}/a;" in done.stderr


def test_inspect_says_who_sees_and_run_refuses_for_the_rest(tmp_path):
    blind = puppet({asked(): "Fine."})
    for model, sees in [(seeing(), True), (blind, False)]:
        assert ("\nImages         yes" in output(INGLE, "inspect", model)) == sees
        assert json.loads(output(INGLE, "inspect", model, "--json"))["sees_images"] == sees
    (tmp_path / "a.png").write_bytes(swatch("red"))
    for file, complaint in [("a.png", "cannot see images"), ("lost.png", "No such file")]:
        done = attempt(INGLE, "run", blind, "hi", "--image", tmp_path / file)
        assert (done.returncode, done.stdout) == (1, b"") and complaint in done.stderr


@pytest.mark.slow
def test_a_real_model_reads_a_dragged_picture(start, tmp_path):
    (tmp_path / "a word.png").write_bytes(picture())
    chat = start(seeing_model(), "--temperature", 0, "--max-tokens", 12)
    assert WORD in chat.say(f"'{tmp_path}/a word.png' {QUESTION}").upper()
