"""How the program takes a model's name: as the first word of `run`, and in the shells."""

import os
import re
import shutil

import pytest

from mock_hub import MockHub
from puppets import asked, puppet
from serving import until
from support import INGLE, attempt, output
from terminal import Terminal

DEFAULT, TINY = "mlx-community/Qwen3-1.7B-4bit", "acme/Tiny-1B-Chat"


def files_of(reply):
    return {path.name: path.read_bytes() for path in puppet({asked(): reply}).iterdir()}


@pytest.fixture(scope="module")
def published():
    hub = MockHub()
    hub.publish(DEFAULT, files_of("Default."))
    for name in [TINY, "acme/plain", "other/Tiny-1B-Chat"]:
        hub.publish(name, files_of("Fine."))
    yield hub
    hub.close()


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    for name in ["HF_HUB_OFFLINE", "HF_TOKEN"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", published.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return published


def run(*words, **settings):
    return output(INGLE, "run", *words, **settings).strip()


def refusal(*words):
    done = attempt(INGLE, "run", *words)
    assert done.returncode == 1 and not done.stdout
    return done.stderr


def test_a_word_that_names_a_model_is_the_model(hub):
    shutil.copytree(puppet({asked(): "Fine."}), "my folder")
    links = [f"{hub.url}/{TINY}", f"https://huggingface.co/{TINY}/tree/main"]
    for word in ["acme/plain", TINY, *links, "tiny-1b-chat", "plain", "my folder"]:
        assert run(word, "hi") == "Fine."
    assert run(TINY, stdin="hi") == run("hi", "-m", "Tiny-1B-Chat") == "Fine."
    assert run("Who is it?", TINY) == run("Who is it?", "plain") == "Fine."
    assert TINY in output(INGLE, "inspect", "tiny-1b-chat")
    assert "Did you mean acme/Tiny-1B-Chat?" in refusal("tiny-1b-caht", "hi")
    assert "Did you mean acme/Tiny-1B-Chat?" in refusal("hi", "-m", "acme/Tiny-1B-Caht")
    output(INGLE, "pull", "other/Tiny-1B-Chat")
    assert f"{TINY} or other/Tiny-1B-Chat" in refusal("tiny-1b-chat", "hi")
    assert DEFAULT not in output(INGLE, "list")


def test_a_look_alike_downloads_nothing(hub):
    for word in ["acme/missing", "acme/Lost-7B", "llama3.2:1b", "gemma3", "./models/lost"]:
        assert f"ingle run -- {word}" in refusal(word, "hi")
    assert "lost.gguf" in refusal("lost.gguf", "hi")
    assert not output(INGLE, "list")


def test_other_words_stay_prompts(hub):
    os.mkdir("tests")
    done = attempt(INGLE, "run", "and/or")
    assert done.stdout == b"Default.\n" and f"prompt for {DEFAULT}" in done.stderr
    output(INGLE, "pull", TINY)
    for word in ["hello", "input/output", "24/7", "H2O", "tests", "tiny", f"{TINY} is what?"]:
        assert run(word) == "Default."
    assert run("describe", TINY) == run("--", "What is", TINY) == "Default."
    assert run("--", TINY) == run(TINY, "-m", DEFAULT) == "Default."
    assert run("and/or", env={"HF_HUB_OFFLINE": "1"}) == "Default."


# ---- Completion ----

TYPED = {
    "ingle bat": "ingle batch",
    "ingle batch x --max-num-s": "ingle batch x --max-num-seqs",
    "ingle run ac": f"ingle run {TINY}",
    "ingle run -q Tin": "ingle run -q Tiny-1B-Chat",
    "ingle serve --draft-model=ac": f"ingle serve --draft-model={TINY}",
    "ingle run --device we": "ingle run --device webgpu",
    "ingle run --image pict": "ingle run --image picture.png",
    "ingle run --image=pict": "ingle run --image=picture.png",
    "ingle run --seed pict": "ingle run --seed pict",
    "ingle tokenize < pict": "ingle tokenize < picture.png",
    "ingle rm llama:": "ingle rm llama:1b",
    "ingle keys rot": "ingle keys rotate",
    "ingle completion z": "ingle completion zsh",
}
# Each writes down the line, and clears it, at Ctrl-T.
SHELLS = {
    "bash": (
        ".bashrc",
        ["-c", "exec bash --noprofile --rcfile .bashrc -i"],
        """PS1="ready>"; eval "$(ingle completion bash)"
        bind -x '"\\C-t": echo "$READLINE_LINE" >>lines; READLINE_LINE='""",
    ),
    "zsh": (
        ".zshrc",
        ["-di"],
        """PS1="ready>"; autoload compinit; compinit -uD; eval "$(ingle completion zsh)"
        record() { print -r -- $BUFFER >>lines; BUFFER= }; zle -N record; bindkey -e '^T' record""",
    ),
    "fish": (
        "start.fish",
        ["--no-config", "-i", "-C", "source start.fish"],
        """ingle completion fish | source; set fish_autosuggestion_enabled 0; bind \\t complete
        function fish_prompt; echo "ready>"; end
        bind \\ct 'commandline >>lines; commandline ""'""",
    ),
}


def ollama_model(folder):
    """A name with a colon, which shells take apart. It need not be able to run."""
    manifest = folder / "manifests/registry.ollama.ai/library/llama/1b"
    manifest.parent.mkdir(parents=True)
    layer = '{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:%s", "size": 1}'
    manifest.write_text('{"layers": [%s]}' % (layer % ("0" * 64)))
    return str(folder)


@pytest.mark.parametrize("shell", SHELLS)
def test_a_real_shell_completes(hub, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    output(INGLE, "pull", TINY)
    name, flags, startup = SHELLS[shell]
    (tmp_path / name).write_text(startup + "\n")
    (tmp_path / "picture.png").touch()
    lines = tmp_path / "lines"
    lines.touch()
    env = dict.fromkeys(["HOME", "ZDOTDIR", "XDG_DATA_HOME", "XDG_CONFIG_HOME"], str(tmp_path))
    env |= {"PATH": f"{INGLE.parent}:{os.environ['PATH']}"}
    env |= {"OLLAMA_MODELS": ollama_model(tmp_path / "ollama")}
    with Terminal(*flags, program=shutil.which(shell), env=env) as terminal:
        terminal.expect("ready>")
        terminal.type("".join(f"{typed}\t\x14" for typed in TYPED))
        until(lambda: not terminal.watch(0) and lines.read_text().count("\n") == len(TYPED))
    assert [line.strip() for line in lines.read_text().splitlines()] == list(TYPED.values())


def test_completion_has_every_command_and_flag():
    def choices(*words):
        lines = output(INGLE, "__complete", *words).splitlines()
        return [line.split("\t")[0] for line in lines]

    listed = output(INGLE, "--help").split("Commands:\n")[1].split("\n\n")[0]
    assert choices("") == [line.split()[0] for line in listed.splitlines()]
    for command in choices(""):
        flags = re.findall(r"^  (?:-\w,| {3}) (--[\w-]+)", output(INGLE, command, "--help"), re.M)
        assert choices(command, "-") == [*flags, "--help"]
