"""What `ingle quantize` leaves on the disk, and corpora as people save them."""

import json
import os
import signal
import subprocess

import pytest

from puppets import asked, puppet
from support import INGLE, attempt


def source():
    return puppet({asked(): "Hello."})


def quantize(out, *flags):
    done = attempt(INGLE, "quantize", source(), "-o", out, *flags)
    assert done.returncode == 0, done.stderr
    return done.stderr


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("next_name", ["out", "other"])
def test_a_draft_is_removed_once_its_run_is_dead(tmp_path, next_name):
    look_alikes = {"out.partial-notes/a": b"a", "mine.partial-0123abcd/a": b"a"}
    flags = ["-o", tmp_path / "out", "--calibration", "self", "--calibration-tokens", "100000"]
    command = [INGLE, "quantize", source(), "-t", "1", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            assert any(b"Writing calibration text" in line for line in process.stderr)
            process.send_signal(signal.SIGSTOP)
            (draft,) = tmp_path.iterdir()
            before = contents(draft)
            write(tmp_path, look_alikes)
            quantize(tmp_path / next_name)
            assert contents(draft) == before
        finally:
            process.kill()
    assert draft.name in quantize(tmp_path / next_name, "--force")
    assert set(os.listdir(tmp_path)) == {next_name, *map(os.path.dirname, look_alikes)}


OWN = [
    ".git/HEAD",
    "README.md",
    "tokenizer_notes.txt",
    "model-best.safetensors",
    "runs/config.json",
    "1_run/config.json",
]
STALE = [
    "model.safetensors-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "additional_chat_templates/tool_use.jinja",
]


@pytest.mark.parametrize("was_killed", [False, True])
def test_force_replaces_only_a_checkpoints_files(tmp_path, was_killed):
    out, own = tmp_path / "out", {name: name.encode() for name in OWN}
    quantize(out)
    write(out, own | dict.fromkeys([*STALE, "added_tokens.json"], b"old"))
    if was_killed:  # as it was replacing them
        (out / "config.json").rename(out / ".ingle-unfinished-1")
    quantize(out, "--force", "--bits", 8)
    quantize(tmp_path / "fresh", "--bits", 8)
    assert contents(out) == contents(tmp_path / "fresh") | own
    assert sorted(os.listdir(tmp_path)) == ["fresh", "out"]


def test_force_puts_the_old_checkpoint_back_if_the_new_one_cannot_move_in(tmp_path):
    out = tmp_path / "out"
    quantize(out)
    (out / "tokenizer_config.json").unlink()
    write(out, {"tokenizer_config.json/in the way": b"a", STALE[-1]: b"old"})
    before = contents(out)
    done = attempt(INGLE, "quantize", source(), "-o", out, "--force", "--bits", 8)
    assert done.returncode == 1 and "tokenizer_config.json" in done.stderr
    assert contents(out) == before and os.listdir(tmp_path) == ["out"]


def test_force_drops_a_link_to_templates_and_leaves_them(tmp_path):
    out, link = tmp_path / "out", tmp_path / "out/additional_chat_templates"
    quantize(out)
    write(tmp_path, {"mine/default.jinja": b"old"})
    link.symlink_to(tmp_path / "mine")
    quantize(out, "--force")
    assert not link.exists() and contents(tmp_path / "mine") == {"default.jinja": b"old"}


RECORDS = [{"text": "# Some words."}, {"text": "More words."}]
LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS)
LIST = json.dumps(RECORDS, indent=2)


def evaluate(tmp_path, text):
    (tmp_path / "text").write_bytes(text.encode())
    return attempt(INGLE, "eval", source(), "--text", tmp_path / "text", "--json", "-t", 1)


def tokens(tmp_path, text):
    done = evaluate(tmp_path, text)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["tokens"]


@pytest.mark.parametrize(
    "text",
    [
        f"# a\n\n// b\n{LINES}",
        LINES.replace("\n", "\n  # a\n"),
        LINES.replace("\n", "\r"),
        f"# a\n{LIST}",
    ],
)
def test_records_among_comments_are_records(tmp_path, text):
    assert tokens(tmp_path, text) == sum(len(record["text"]) - 1 for record in RECORDS)


@pytest.mark.parametrize(
    "text, cause",
    [
        (f"Exported today\n{LINES}", "line 1 of the JSON Lines"),
        (f"/*\n * a\n * b\n * c\n * d\n */\n{LINES}", "line 1 of the JSON Lines"),
        (f"# a\r\n{LINES}2 rows\n", "line 4 of the JSON Lines"),
        (f"Exported today\n{LIST}", "other text around it"),
        (f"```json\n{LIST}\n```\n", "other text around it"),
        (LIST[:-1], "begins as JSON"),
        (LINES.replace("\n", ",\n"), "begins as JSON"),
        (LINES.replace('"', "'"), "begins as JSON"),
        ("[1, 2]\n[3, 4]\n", "line 1 of the JSON Lines"),
    ],
)
def test_what_is_nearly_json_is_not_taken_for_prose(tmp_path, text, cause):
    done = evaluate(tmp_path, text)
    assert done.returncode == 1 and cause in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        '# Title\nSend this:\n{"text": "a"}\nIt answers.\n// Done',
        '```json\n{"text": "a"}\n```\nSend that.\nIt answers.',
    ],
)
def test_prose_keeps_its_headings_and_its_examples(tmp_path, text):
    assert tokens(tmp_path, text) == len(text) - 1
