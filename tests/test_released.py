"""What a release stored still opens, and the programs in its manual still run.

tests/released/record.py made the folders there, each with the release that it is named for.
"""

import json
import os
import re
import shutil
import sys
import tarfile
from types import SimpleNamespace

import pytest

from checkpoints import edited, tiny
from forward import IDS
from mock_hub import MockHub
from puppets import asked, puppet
from serving import TEXT, serve, until
from support import BUILD, INGLE, REAL_MODEL, ROOT, attempt, output

FOLDERS = sorted(path.parent for path in (ROOT / "tests/released").glob("*/facts.json"))
C_PROGRAM = """
#include <assert.h>
#include <ingle.h>
#include <stdio.h>
static bool on_event(void *user, const ingle_event *event) {
    if (event->kind == INGLE_EVENT_TEXT || event->kind == INGLE_EVENT_CALL)
        fputs(event->text, stdout);
    return true;
}
int main(int argc, char **argv) {
    ingle_error error = {0};
    ingle_model *model = ingle_model_load(argv[1], NULL, &error);
    const char *messages = "[{\\"role\\": \\"user\\", \\"content\\": \\"Call\\"}]";
    const char *tools = "[{\\"type\\": \\"function\\", \\"function\\": {\\"name\\": \\"f\\"}}]";
    ingle_conversation conversation = {&(ingle_message){"user", "Hi"}, 1};
    ingle_prompt *prompt = ingle_apply_template(model, &conversation, &error);
    const int32_t *tokens = prompt->tokens;
    size_t count = prompt->count;
    int32_t token = 0;
    ingle_request_options options;
    {
        %s
    }
    fputs(error.message, stderr);
    printf(" %%d", token);
}
"""


@pytest.fixture(scope="module", params=FOLDERS, ids=lambda folder: folder.name)
def release(request):
    facts = json.loads((request.param / "facts.json").read_text())
    programs = json.loads((request.param / "programs.json").read_text())
    return SimpleNamespace(folder=request.param, programs=programs, **facts)


@pytest.fixture
def home(release, tmp_path, monkeypatch):
    """The release's files. Its link names the folder where they were made, so that is changed."""
    with tarfile.open(release.folder / "models.tar.xz") as archive:
        archive.extractall(tmp_path, filter="fully_trusted")
    for link in (tmp_path / "hub/.ingle-links").iterdir():
        target = os.readlink(link).replace(release.home, str(tmp_path))
        link.unlink()
        link.symlink_to(target)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


def scripted():
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    replies = {"": '{"city": "Paris"}', "Call": call, "Oslo?": call}
    cues = {asked(question): reply for question, reply in replies.items()}
    return puppet(cues | {asked(thinking=False): replies[""]})


def test_checkpoints_the_cache_and_its_links_open(release, home):
    """The scores are transformers' and mlx-lm's."""
    listed = output(INGLE, "list")
    assert re.search(r"owner/cached.*ready", listed) and re.search(r"linked.*ready", listed)
    request = {"prompt": IDS[:20], "echo": True, "logprobs": 0, "max_tokens": 0}
    with serve(None, "--device", "reference") as server:
        for model, expected in [("owner/cached", release.cached), ("linked", release.quantized)]:
            scores = server.post(TEXT, model=model, **request)["choices"][0]["logprobs"]
            assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
    output(INGLE, "rm", "owner/cached", "linked")
    assert json.loads(output(INGLE, "list", "--json")) == []
    assert output(INGLE, "run", "Hi", "-m", home / "quantized", "-n", 4)


def test_a_key_file_opens_and_the_metrics_keep_their_names(release):
    with serve(scripted(), "--api-key-file", release.folder / "keys") as server:
        assert server.ask("/v1/models", X_Api_Key="alice").status == 401
        for server.headers["X_Api_Key"] in release.keys.values():
            server.post(TEXT, prompt="a", max_tokens=1)
        assert set(release.metrics) <= {sample.name for sample in server.samples()}
        until(lambda: all(f"key={name}" in server.log() for name in release.keys))


def test_every_flag_and_function_is_still_there(release):
    for command, flags in release.flags.items():
        assert set(flags) <= set(re.findall(r"--[a-z0-9-]+", output(INGLE, command, "--help")))
    library = next(BUILD.glob("libingle.[sd][oy]*"))
    assert set(release.functions) <= set(re.findall(r"ingle_\w+", output("nm", "-g", library)))


# ---- The manual's programs. Its hub is a stand-in, with small models under the same names --------


@pytest.fixture
def manual(release, tmp_path, monkeypatch):
    hub = MockHub()
    large = edited(tiny(), tmp_path / "large", max_position_embeddings=40960)
    models = {"Qwen/Qwen3-0.6B": large, "Qwen/Qwen3-4B": large, REAL_MODEL: scripted()}
    for name, folder in (models | {"mlx-community/Qwen3-1.7B-4bit": scripted()}).items():
        hub.publish(name, {file.name: file.read_bytes() for file in folder.iterdir()})
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.chdir(tmp_path)
    yield release.programs
    hub.close()


def python(*blocks):
    env = {"PYTHONPATH": str(ROOT / "python"), "INGLE_LIBRARY_FOLDER": str(BUILD)}
    return output(sys.executable, "-c", "\n".join(blocks), env=env)


@pytest.mark.slow
def test_the_python_programs(manual):
    printed = python(*(code for name, code in manual.items() if name.startswith("python-")))
    assert printed.startswith('{"city": "Paris"}\n{"city": "Paris"}')
    assert "4-bit" in printed and "{'city': 'Paris'}\nhttp://127.0.0.1:" in printed


@pytest.mark.slow
def test_the_clients_programs(manual):
    tools = 'tools = [{"name": "f", "description": "", "parameters": {}}]'
    blocks = [
        manual["server-1.python"],
        tools,
        manual["clients-5.python"],
        "print(reply.tool_calls)",
    ]
    with serve(scripted()) as server:
        printed = python(*(it.replace("http://127.0.0.1:8000", server.url) for it in blocks))
    assert printed.startswith("{\"city\": \"Paris\"}\n[{'name': 'f'")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, printed",
    [
        ("chat.c", '{"city": "Paris"}\n'),
        ("library-0.c", '{"city": "Paris"} 0'),
        ("library-1.c", " 123"),
        ("structured-output-0.c", '{"city": "Paris"} 0'),
        ("tools-0.c", "f 0"),
    ],
)
def test_the_c_programs(manual, name, printed):
    code = manual[name] if "main(" in manual[name] else C_PROGRAM % manual[name]
    flags = [f"-I{ROOT}/include", f"-L{BUILD}", "-lingle", f"-Wl,-rpath,{BUILD}"]
    output("cc", "-x", "c", "-", *flags, "-o", "program", stdin=code)
    done = attempt("./program", REAL_MODEL, "Hi")
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, printed, "")


@pytest.mark.slow
def test_the_commands(manual, tmp_path):
    """Those that take minutes, or need other programs, are left to the tests of their subjects."""
    lines = {line for name in manual if name.endswith(".sh") for line in manual[name].split("\n")}
    commands = [
        re.sub(r"\s+(#.*|&)$", "", it) for it in sorted(lines) if re.search(r"ingle \w", it)
    ]
    commands = [it for it in commands if not re.search(r"self|bench|qwen3-4bit|ingle run$", it)]
    (tmp_path / "notes.txt").write_text("Some words to measure. " * 9)
    (tmp_path / "build").symlink_to(BUILD)
    shutil.copytree(tiny(), tmp_path / "MODEL")
    shutil.copytree(tiny(), tmp_path / "models/my-finetune")
    env = {"PATH": f"{BUILD}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    assert len(commands) > 15
    for command in commands:
        if "ingle serve" in command:
            with serve(None, *re.sub(r"--port \d+", "", command).split()[2:]) as server:
                assert server.ask("/v1/models").status == 200
        else:
            brief = command.replace("ingle run", "ingle run -n 20").replace("git diff", "echo +a")
            output("sh", "-c", brief, stdin="Hi", env=env)
