"""`ingle run` on a terminal: the chat, styles and Ctrl-C."""

import json
import os
import re
import signal
import stat
import termios
import textwrap
from contextlib import ExitStack

import pytest

from puppets import CHATML, asked, encode, puppet
from support import real_model
from terminal import Terminal, plain

PROMPT = ">>> "
UP, LEFT, CTRL_A, CTRL_C, CTRL_D, CTRL_W = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x17"
STORY = " ".join(map(str, range(100, 125)))
CODE = "alpha = beta + gamma * delta - epsilon / zeta"
HOSTILE = "a\x1b]0;title\x07b\x1b[2Jc\rd\x9be\x7f\x08f\tg"
REPLIES = {
    asked(): "Fine.",
    asked("story"): STORY,
    asked("sing"): "la " * 20,
    asked("ponder"): "<think>\nHmm.\n</think>\n\nDone.",
    asked("ponder", thinking=False): "At once.",
    asked("brood"): "<think>\n" + "um " * 20,
    asked("code"): f"```\n{CODE}\n```\n{STORY}",
    asked("escape"): HOSTILE,
}
# The message "dump" makes this template fail, with all the earlier messages as its complaint.
# That has little room, and a song runs on until it is stopped, so a song is given by its length.
TEMPLATE = (
    "{% if messages[-1].content == 'dump' %}{% set past = namespace(all=[]) %}"
    "{% for it in messages[:-1] %}{% set size = it.content | length %}"
    "{% set is_song = size > 4 and it.content == ('la ' * size)[:size] %}"
    "{% set past.all = past.all + [[it.role, size if is_song else it.content]] %}"
    "{% endfor %}{{ raise_exception('<<' + (past.all | tojson) + '>>') }}{% endif %}" + CHATML
)


@pytest.fixture(scope="module")
def model():
    return puppet(REPLIES, TEMPLATE, context=100_000)


class Chat(Terminal):
    def say(self, keys, end="\r"):
        """Types an entry, and returns all that is shown up to the next prompt."""
        self.type(keys + end)
        return plain(self.expect("\n" + PROMPT))

    def messages(self):
        found = json.loads(re.search("<<(.*)>>", self.say("dump"))[1])
        return [(role, ("la " * it)[:it] if isinstance(it, int) else it) for role, it in found]

    def questions(self):
        return [content for role, content in self.messages() if role == "user"]


@pytest.fixture
def start(model, tmp_path):
    with ExitStack() as stack:

        def start_chat(*flags, env=None, **streams):
            env = {"XDG_STATE_HOME": str(tmp_path / "state"), "EDITRC": "/dev/null"} | (env or {})
            chat = stack.enter_context(Chat("run", "--model", model, *flags, env=env, **streams))
            chat.expect(PROMPT)
            return chat

        yield start_chat


def paste(text):
    return f"\x1b[200~{text}\x1b[201~"


def assert_terminal_is_back(chat):
    assert chat.shown.rindex(b"\x1b[?2004l") > chat.shown.rindex(b"\x1b[?2004h")
    wanted = termios.ICANON | termios.ECHO | termios.ISIG
    inputs, _, _, modes, *_ = termios.tcgetattr(chat.keyboard)
    assert modes & wanted == wanted and inputs & termios.ICRNL


def test_turns_build_on_each_other_and_on_the_cache(start):
    chat = start("--system", "Be brief.", "--page-size", 16)
    first = chat.say("one " * 20)
    assert "\nFine.\n" in first and "cached" not in first
    tokens = int(re.search(r"prompt (\d+) tokens", first)[1])
    cached = int(re.search(r"\((\d+) cached\)", chat.say("two"))[1])
    assert cached > tokens - 16
    assert chat.messages() == [
        ("system", "Be brief."),
        ("user", "one " * 20),
        ("assistant", "Fine."),
        ("user", "two"),
        ("assistant", "Fine."),
    ]


@pytest.mark.parametrize("flags, kept", [([], False), (["--kv-cache-size", "1M"], True)])
def test_forgotten_turns_do_not_pile_up_in_the_cache(start, flags, kept):
    chat = start("--max-model-len", 128, *flags)
    for letter in "abc":
        chat.say(letter * 90)
        chat.say("/clear")
    assert ("cached" in chat.say("a" * 90)) == kept


@pytest.mark.parametrize("keys", [CTRL_D, "/exit\r", "/bye\r", '"""\rhalf' + "\r" + CTRL_D])
def test_leaving_puts_the_terminal_back(start, keys):
    chat = start()
    chat.say("hello")
    *lines, last = re.split("(?<=\r)(?=.)", keys)
    for line in lines:
        chat.type(line)
        chat.expect("... ")
    chat.type(last)
    assert chat.finish()[0] == 0
    assert_terminal_is_back(chat)


@pytest.mark.parametrize("keys, shown", [("half", "half"), ("sing\r", "la la")])
def test_being_killed_puts_the_terminal_back(start, keys, shown):
    chat = start()
    chat.type(keys)
    chat.expect(shown)
    chat.process.terminate()
    assert chat.finish()[0] == -signal.SIGTERM
    assert_terminal_is_back(chat)


def test_what_is_typed_during_an_answer_waits_for_the_next_entry(start):
    chat = start()
    chat.type("sing\r")
    chat.expect("la la")
    chat.type(paste("one\rtwo") + "\r")
    chat.process.send_signal(signal.SIGINT)  # the key would also discard what has been typed
    assert "one" not in chat.expect("Stopped.")
    chat.expect("Fine.")
    chat.expect(PROMPT)
    assert chat.questions() == ["sing", "one\ntwo"]


def test_the_line_is_drawn_again_for_a_new_width(start):
    chat = start(columns=40)
    chat.type("x" * 99 + "!")
    chat.expect("!")
    termios.tcsetwinsize(chat.device, (24, 60))
    chat.expect("\x1b[1A\r\x1b[J" + PROMPT + "x" * 56)
    chat.say("?")
    assert chat.questions() == ["x" * 99 + "!?"]


@pytest.mark.parametrize("columns", [30, 31, 32, 33])
def test_prose_breaks_between_words_and_code_does_not(start, columns):
    chat = start(columns=columns)
    assert f"```\n{CODE}\n```\n{textwrap.fill(STORY, columns)}\n" in chat.say("code")
    assert chat.messages()[-1] == ("assistant", REPLIES[asked("code")])


@pytest.mark.parametrize("locale", ["C", "C.UTF-8", "xx_XX.missing"])
def test_editing_is_by_character_in_any_locale(start, locale):
    chat = start(env={"LC_ALL": locale})
    chat.say(f"naï\udce9ve 東京鱻\x7f oops{CTRL_W}🦩{LEFT}ř{CTRL_A}é")
    assert chat.questions() == ["énaïve 東京 ř🦩"]


def test_several_lines_make_one_message(start):
    chat = start()
    chat.say("See: " + paste("a\r\n\tb\r\r/exit\né\udcff") + "?")
    chat.say("one\x1b\rtwo")
    chat.say('"""short"""')
    chat.say(paste('"""A docstring."""\rpass'))
    for line in ['"""', "  x", "", "y"]:
        chat.type(line + "\r")
        chat.expect("... ")
    chat.say('"""')
    expected = ["See: a\n\tb\n\n/exit\né\ufffd?", "one\ntwo", "short", '"""A docstring."""\npass']
    assert chat.questions() == [*expected, "  x\n\ny"]


def test_a_long_paste_shows_as_a_label_and_arrives_whole(start, tmp_path):
    chat = start()
    lines = "".join(f"é{number}\r" for number in range(30))
    assert "[paste 1: 30 lines]>" in chat.say(f"<{paste(lines)}>")
    chat.say(UP + "!")
    message = "<" + lines.replace("\r", "\n") + ">"
    assert chat.questions() == [message, message + "!"]
    assert b"paste" not in (tmp_path / "state/ingle/history").read_bytes()


def test_a_paste_larger_than_the_terminals_buffer_is_not_cut(start):
    chat = start("--max-model-len", 100)
    tokens = len(encode("<|im_start|>user\n" + asked("x" * 50_000)))
    assert f"takes {tokens} tokens" in chat.say(paste("x" * 50_000))


def test_history_is_private_shared_and_kept(start, tmp_path):
    first, second = start(), start()
    first.say(paste("two\rlines é\\"))
    second.say("other")
    first.say(" secret")
    file = tmp_path / "state/ingle/history"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert b"secret" not in file.read_bytes()
    later = start()
    later.say(UP + UP)
    assert later.questions() == ["two\nlines é\\"]


def test_chat_goes_on_if_history_cannot_be_saved(start, tmp_path):
    (tmp_path / "state").write_text("a file, not a folder")
    chat = start()
    assert "History will not be saved" in chat.say("one")
    assert "History" not in chat.say(UP)
    assert chat.questions() == ["one", "one"]


def test_ctrl_c_clears_the_line_or_the_block(start):
    chat = start()
    assert "Ctrl-D" in chat.say("", end=CTRL_C)
    chat.type('"""\r')
    chat.expect("... ")
    chat.say("nor this", end=CTRL_C)
    chat.say(f"never mind{LEFT}{CTRL_C}this")
    assert chat.questions() == ["this"]


def test_ctrl_c_stops_the_answer_and_keeps_the_part_given(start):
    chat = start(columns=0)
    chat.type("sing\r")
    shown = plain(chat.expect("la la la"))
    chat.interrupt()
    shown += plain(chat.expect("\n" + PROMPT))
    given = re.search("(la la[la ]*)\nStopped", shown)[1]
    assert chat.messages() == [("user", "sing"), ("assistant", given)]
    assert "Fine." in chat.say("again")


def test_a_message_stopped_while_thinking_is_taken_back(start):
    chat = start(env={"NO_COLOR": "1"})
    chat.type("brood\r")
    chat.expect("um um")
    chat.interrupt()
    chat.expect("\n" + PROMPT)
    assert chat.messages() == []


def test_commands(start):
    chat = start()
    assert all(name in chat.say("/help") for name in ["/clear", "/system", "/think", "/exit"])
    assert "did you mean /clear?" in chat.say("/claer")
    chat.say("one")
    chat.say('/system """Be kind."""')
    assert "Be kind." in chat.say("/system")
    assert chat.messages()[:2] == [("system", "Be kind."), ("user", "one")]
    chat.say("/clear  ")
    assert chat.messages() == [("system", "Be kind.")]
    chat.say("/system off")
    chat.say("/etc/hosts is what?")
    assert chat.messages() == [("user", "/etc/hosts is what?"), ("assistant", "Fine.")]


def test_thinking_is_switched_and_left_out_of_later_turns(start):
    chat = start()
    assert "Hmm.\n\nDone.\n" in chat.say("ponder")
    assert chat.messages()[-1] == ("assistant", "Done.")
    assert "Thinking is off" in chat.say("/think")
    assert "At once." in chat.say("ponder")
    assert "on or off" in chat.say("/think hard")
    chat.say("/think on")
    assert "Hmm." in chat.say("ponder")


def test_oldest_turns_go_when_a_message_does_not_fit(start):
    chat = start("--system", "Stay.", "--max-model-len", 256)
    for word in "abc":
        assert "dropped" not in chat.say(word * 20)
    assert "dropped the oldest 2 turns" in chat.say("d" * 80)
    assert chat.messages()[0] == ("system", "Stay.")
    assert chat.questions() == ["c" * 20, "d" * 80]


def test_oldest_turns_go_in_mid_answer(start):
    chat = start("--system", "Stay.", "--max-model-len", 200, columns=200)
    chat.say("a" * 80)
    shown = chat.say("story")
    assert f"\n{STORY}\n" in shown and "cut" not in shown
    assert "dropped the oldest 1 turn" in shown.split(STORY)[1]
    assert chat.messages() == [("system", "Stay."), ("user", "story"), ("assistant", STORY)]


def test_an_answer_that_fills_the_context_alone_is_cut(start):
    chat = start("--max-model-len", 128)
    chat.say("one")
    assert "the context window of 128 tokens is full" in chat.say("sing")
    assert "Fine." in chat.say("two")


def test_a_message_too_long_is_refused_and_nothing_is_lost(start):
    chat = start("--max-model-len", 128)
    chat.say("one")
    shown = chat.say("x" * 130)
    assert "--max-model-len" in shown and "dropped" not in shown
    assert chat.questions() == ["one"]


def test_a_base_model_continues_each_entry(start):
    chat = start("--model", puppet({"Once": " upon a time"}, template=None))
    assert b"no chat template" in chat.shown
    assert " upon a time\n" in chat.say("Once")
    assert "no system prompt" in chat.say("/system Be brief.")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_chat_works_with_one_stream_redirected(start, tmp_path, stream):
    with open(tmp_path / "log", "w") as log:
        chat = start(**{stream: log})
    chat.say("one")
    chat.type(CTRL_D)
    assert chat.finish()[0] == 0
    logged = (tmp_path / "log").read_text()
    assert logged == "Fine.\n" if stream == "stdout" else "peak memory" in logged
    assert "\x1b" not in logged


def test_a_dumb_terminal_gets_no_escapes(start):
    chat = start(env={"TERM": "dumb"})
    assert "[thinking]\nHmm.\n[end of thinking]\n\nDone.\n" in chat.say("ponder")
    assert b"\x1b" not in chat.shown


def run_once(model, prompt, env=None):
    with Terminal("run", prompt, "--model", model, env=env) as terminal:
        code, shown = terminal.finish()
    assert code == 0, shown
    return shown


def test_thinking_is_dimmed_unless_no_color_is_set(model):
    shown = run_once(model, "ponder")
    assert "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", shown, re.S)).startswith("Hmm.")
    assert "\r\nDone.\r\n" in shown
    assert "\x1b" not in run_once(model, "ponder", {"NO_COLOR": "1"})


def test_control_characters_do_not_reach_the_terminal(model):
    shown = run_once(model, "escape", {"NO_COLOR": "1"})
    assert "a^[]0;title^Gb^[[2Jcd\ufffde^?^Hf\tg\r\n" in shown


def test_ctrl_c_ends_a_single_answer(model):
    with Terminal("run", "sing", "--model", model) as terminal:
        terminal.expect("la la")
        terminal.type(CTRL_C)
        assert terminal.finish()[0] == 130


def test_ctrl_c_ends_a_load(model, tmp_path):
    os.mkfifo(tmp_path / "template")  # the load waits here, for a writer
    with Terminal("run", "hi", "-m", model, "--chat-template", tmp_path / "template") as terminal:
        terminal.expect("Loading")
        terminal.type(CTRL_C)
        assert terminal.finish()[0] == 130


@pytest.mark.slow
def test_a_real_model_remembers(start):
    chat = start("--model", real_model(), "--temperature", 0, "--max-tokens", 24)
    assert "Paris" in chat.say("What is the capital of France?")
    shown = chat.say("And of Italy?")
    assert "Rome" in shown and "cached" in shown
