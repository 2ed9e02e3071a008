"""The terminal chat's commands, and how it shows answers."""

import json
import re
import shutil
import stat
import textwrap
from contextlib import ExitStack

import pytest

from puppets import asked, puppet
from support import INGLE, attempt, output
from terminal import Terminal, plain
from test_chat_terminal import PROMPT, TEMPLATE, Chat, paste

MARKDOWN = """## Title
A **bold** and *slanted `x*y` one*, ~~old~~ ***all***.
- item _one_
> said
$x^*$, $y^*$ 2 * 3 * 4 *.c *.h a_b_c __init__ **kwargs
```py
# **not** bold
```
**\x1b[2J** 中**文**字 `end"""
LIST = "1. " + " ".join(f"**w{n}**" for n in range(10, 24))
REPLIES = {
    asked(): "Fine.",
    asked("days"): "Mon Tue Wed",
    asked("number"): "12",
    asked("style"): MARKDOWN,
    asked("list"): LIST,
}


@pytest.fixture(scope="module")
def model():
    return puppet(REPLIES, TEMPLATE, context=100_000)


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = {"XDG_STATE_HOME": str(tmp_path / "state"), "EDITRC": "/dev/null", "HOME": str(tmp_path)}
    env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    with ExitStack() as stack:

        def start_chat(*flags):
            chat = stack.enter_context(Chat("run", model, *flags, env=env, columns=400))
            chat.expect(PROMPT)
            return chat

        yield start_chat


def test_set(start):
    chat = start("--temperature", 0.5)
    assert re.search(r"temperature +0.5\n", chat.say("/set"))
    assert re.search(r"max-tokens +3\n", chat.say("/SET parameter num_predict 3"))
    assert "\nMon\n" in chat.say("days")
    assert "from -1 to" in chat.say("/set max_tokens many")
    assert "\nMon\n" in chat.say("days")
    chat.say("/set max-tokens default")
    chat.say('/set stop=" Wed"')
    assert "\nMon Tue\n" in chat.say("days")
    assert "did you mean temperature?" in chat.say("/set temprature 1")
    chat.say('/set json-schema {"const": 13}')
    assert re.search(r"\n13\s*\n", chat.say("number"))
    chat.say("/set json-schema off")
    assert "\nFine.\n" in chat.say("hi")


def test_retry_and_undo(start):
    chat = start("--max-tokens", 3)
    assert "no message" in chat.say("/retry") and "nothing to undo" in chat.say("/undo")
    chat.say("one")
    chat.say("days")
    chat.say("/set max-tokens -1")
    assert "Mon Tue Wed" in chat.say("/retry")
    chat.say('/set json-schema {"type": "nonsense"}')
    assert "ingle: " in chat.say("/retry")  # and the old answer stays
    assert [text for _, text in chat.messages()] == ["one", "Fin", "days", "Mon Tue Wed"]
    chat.say("/undo")  # only "dump", which got no answer
    assert chat.questions() == ["one", "days"]
    chat.say("/undo")
    chat.say("/undo")
    assert chat.questions() == ["one"]


def test_save_and_load(start, tmp_path):
    chat = start("--system", "Be é.", "--max-model-len", 128)
    chat.say("a" * 60)
    assert "Saved 1 turn" in chat.say("/save ~/my chat.json")
    assert "dropped" in chat.say("b" * 60)
    assert "Saved 2 turns" in chat.say("/save 'my chat.json'")  # its own file, and every turn
    file = tmp_path / "my chat.json"
    saved = json.loads(file.read_text())
    assert (saved["format"], saved["version"]) == ("ingle-chat", 1)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    other = start()
    other.say("something else")
    assert "exists" in other.say("/save my\\ chat.json") and json.loads(file.read_text()) == saved
    for spoiled, complaint in [
        (saved | {"version": 2}, "upgrade"),
        (saved | {"messages": saved["messages"][:2]}, "no answer"),
        (saved | {"messages": [3]}, "message 1"),
        ([], "not a conversation"),
    ]:
        (tmp_path / "bad").write_text(json.dumps(spoiled))
        assert complaint in other.say("/load bad")
    assert other.questions() == ["something else"]
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert "Loaded 2 turns" in other.say("/load my chat.json")
    assert other.messages() == [(it["role"], it["content"]) for it in saved["messages"]]
    assert len(saved["messages"]) == 5
    assert "Saved" in other.say("/save --overwrite bad")
    other.say("/clear")
    assert "exists" in other.say("/save bad") and "cannot write" in other.say("/save no/where")
    assert sorted(it.name for it in tmp_path.iterdir()) == ["bad", "my chat.json", "state"]


def test_read(start, tmp_path):
    (tmp_path / "a b.md").write_bytes("\ufeffé\r\n```\r\n".encode())
    (tmp_path / "binary").write_bytes(b"\0\1\2")
    chat = start()
    assert "not text" in chat.say("/read binary") and "No such file" in chat.say("/read lost")
    chat.say("/read a b.md")
    assert "Dropped" in chat.say("/undo")
    chat.say("/read 'a b.md'")
    chat.say("What?")
    assert "Mon Tue" in chat.say("/read a b.md days")
    block = "a b.md:\n````\né\n```\n````\n\n"
    assert chat.questions() == [block + "What?", block + "days"]


def test_model_keeps_the_conversation_and_survives_a_failure(start, model, tmp_path):
    broken = shutil.copytree(model, tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{}")
    chat = start()
    chat.say("one")
    for name in ["missing", "broken"]:
        assert f"The model is still {model}" in chat.say(f"/model {name}")
        assert "Mon Tue" in chat.say("days")
    chat.say(f"/model {puppet({asked(): 'Other.'}, TEMPLATE)}")
    assert "Other." in chat.say("/retry")
    assert [text for _, text in chat.messages()][::3] == ["one", "Mon Tue Wed"]


def test_a_text_model_refuses_images(start, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG" + bytes(20))
    chat = start()
    assert "cannot see images" in chat.say("/image a.png")
    assert "Nothing was sent" in chat.say(f"What is {tmp_path}/a.png?")
    chat.say(f"Is `{tmp_path}/a.png` like /no/such.png?")
    log = f"made {tmp_path}/a.png\n" * 11 + "Why?"
    assert "only a path" in chat.say(paste(log))
    chat.say("/save saved")
    saved = json.loads((tmp_path / "saved").read_text())["messages"][::2]
    assert [it["content"] for it in saved] == [f"Is `{tmp_path}/a.png` like /no/such.png?", log]


# ---- Answers ----


def shown(model, prompt, columns=200, env=None):
    with Terminal("run", model, prompt, "-q", columns=columns, env=env) as terminal:
        terminal.expect("Loading")
        terminal.expect("\r")
        terminal.expect("\r")
        code, text = terminal.finish()
    assert code == 0
    return text


def test_markdown_is_styled_on_a_screen(model):
    text = shown(model, "style")
    assert plain(text) == (
        "Title\nA bold and slanted x*y one, old all.\n• item one\n│ said\n"
        "$x^*$, $y^*$ 2 * 3 * 4 *.c *.h a_b_c __init__ **kwargs\n"
        "```py\n# **not** bold\n```\n^[[2J 中文字 `end\n"
    )
    styled = {}
    for codes, part in re.findall(r"\x1b\[([0-9;]+)m([^\x1b]*)\x1b\[0m", text):
        styled[codes] = styled.get(codes, "") + part
    assert styled == {
        "1;4": "Title",
        "1": "bold^[[2J文",
        "3": "slanted  oneone",
        "3;36": "x*y",
        "9": "old",
        "1;3": "all",
        "2": "│ ```py```",
        "36": "# **not** bold",
    }


def test_without_styles_the_marks_stay_and_a_pipe_gets_every_byte(model):
    text = shown(model, "style", env={"NO_COLOR": "1"})
    assert text.replace("\r\n", "\n") == MARKDOWN.replace("\x1b", "^[") + "\n"
    assert output(INGLE, "run", model, "style") == MARKDOWN + "\n"


@pytest.mark.parametrize("columns", [29, 30])
def test_styled_text_wraps_by_what_is_shown(model, columns):
    wanted = textwrap.fill(LIST.replace("*", ""), columns, subsequent_indent="   ")
    assert plain(shown(model, "list", columns)) == wanted + "\n"


def test_a_long_prompt_shows_a_bar_that_goes_before_the_answer():
    model = puppet({asked(): "Fine."}, sliding=True)
    with Terminal("run", model, "x" * 2100, "-q") as terminal:
        terminal.finish()
    bars = rb"(\rReading 2119 tokens +\d+% [-#]{16}[ 0-9ms]*)+\r +\rFine.\r\n$"
    assert re.search(bars, terminal.shown)


def test_json_schema(model, tmp_path):
    schema = json.dumps({"const": 13})
    (tmp_path / "schema").write_text(schema, encoding="utf-8-sig")
    for given in [schema, tmp_path / "schema"]:
        assert (
            json.loads(output(INGLE, "run", model, "number", "-n", 9, "--json-schema", given)) == 13
        )
    done = attempt(INGLE, "run", model, "hi", "--json-schema", "{")
    assert done.returncode == 1 and "the JSON schema" in done.stderr
