"""`make install`, and what a C programmer and a shell find there."""

import os
import re
import shlex
import subprocess

import pytest

from puppets import asked, puppet
from serving import until
from support import ROOT, attempt, output

MODEL = puppet({asked("Ping"): "Pong.", asked("Ping", thinking=False): "Pong."})


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Staged under another root, so nothing in it can rely on the prefix."""
    root = tmp_path_factory.mktemp("root")
    output("make", "-C", ROOT, "install", "PREFIX=/opt/ingle", f"DESTDIR={root}")
    yield root / "opt/ingle"
    output("make", "-C", ROOT, "uninstall", f"DESTDIR={root}")
    assert [path for path in root.rglob("*") if not path.is_dir()] == []


@pytest.fixture
def shell(prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    output("ingle", "link", MODEL, "my-puppet")


def test_the_program_answers(shell):
    assert output("ingle", "run", "Ping", "-m", "my-puppet").strip() == "Pong."


@pytest.mark.parametrize("library, flag", [("libingle.so", "-D"), ("libingle.a", "-g")])
def test_libraries_export_the_header_s_functions_and_no_more(prefix, library, flag):
    symbols = output("nm", "--defined-only", flag, prefix / "lib" / library)
    header = (prefix / "include/ingle.h").read_text()
    declared = re.findall(r"^INGLE_API [^(]*\b(ingle_\w+)\(", header, re.MULTILINE)
    assert sorted(re.findall(r"^\w+ \w (\S+)$", symbols, re.MULTILINE)) == sorted(declared)


@pytest.mark.parametrize("static", [False, True])
def test_the_example_builds_through_pkg_config(prefix, tmp_path, static):
    env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    flags = output("pkg-config", "--cflags", "--libs", *["--static"] * static, "ingle", env=env)
    flags = flags.replace("-lingle", "-l:libingle.a") if static else flags
    example = prefix / "share/doc/ingle/examples/chat.c"
    output("cc", example, *shlex.split(flags), "-o", tmp_path / "chat")
    env = {} if static else {"LD_LIBRARY_PATH": f"{prefix}/lib"}
    assert output(tmp_path / "chat", MODEL, "Ping", env=env) == "Pong.\n"


def test_the_example_builds_through_cmake(prefix, tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.16)", "project(user C)"]
    lines += ["find_package(ingle 0.1 REQUIRED)"]
    for kind in ["ingle", "static"]:
        lines += [f"add_executable({kind} {ROOT}/examples/chat.c)"]
        lines += [f"target_link_libraries({kind} ingle::{kind})"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    output("cmake", "-S", tmp_path, "-B", tmp_path / "made", f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path / "made")
    for kind in ["ingle", "static"]:
        assert output(tmp_path / "made" / kind, MODEL, "Ping") == "Pong.\n"


def test_the_man_page_is_sound_and_has_every_flag(prefix, shell):
    page = prefix / "share/man/man1/ingle.1"
    done = attempt("mandoc", "-T", "lint", "-W", "warning", page)
    assert done.returncode == 0, done.stdout
    sections = page.read_text().replace("\\-", "-").split(".SS ingle ")[1:]
    assert len(sections) > 9
    for section in sections:
        text = output("ingle", section.split()[0], "--help")
        flags = re.findall(r"^  (?:-\w, |    )(--[-\w]+)", text, re.MULTILINE)
        assert re.findall(r"^\.TP\n\\fB(?:-\w, )?(--[-\w]+)", section, re.MULTILINE) == flags


TYPED = [
    ("ingle qu", "quantize"),
    ("ingle serve --max-num-s", "--max-num-seqs"),
    ("ingle run --model my-", "my-puppet"),
    ("ingle rm my-", "my-puppet"),
]


@pytest.mark.parametrize("typed, completed", TYPED)
def test_bash_and_fish_complete(prefix, shell, typed, completed):
    bash = f"""source {prefix}/share/bash-completion/completions/ingle
        COMP_WORDS=({typed}) COMP_CWORD={typed.count(" ")}; _ingle; echo "${{COMPREPLY[@]}}" """
    assert output("bash", "-c", bash).split() == [completed]
    fish = f"source {prefix}/share/fish/vendor_completions.d/ingle.fish; complete -C '{typed}'"
    assert [line.split("\t")[0] for line in output("fish", "-c", fish).splitlines()] == [completed]


def test_zsh_completes(prefix, shell, tmp_path):
    """In a terminal. A line is written down when the editor starts, and at each Ctrl-T."""
    lines = tmp_path / "lines"
    lines.touch()
    startup = f"""fpath=({prefix}/share/zsh/site-functions $fpath); autoload compinit; compinit -uD
        record() {{ print -r -- $BUFFER >>{lines}; BUFFER= }}
        zle -N record; zle -N zle-line-init record; bindkey -e '^T' record"""
    (tmp_path / ".zshrc").write_text(startup)
    keyboard, terminal = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    env = os.environ | {"ZDOTDIR": str(tmp_path), "TERM": "xterm"}
    with subprocess.Popen(["zsh", "-di"], **streams, env=env, start_new_session=True) as zsh:
        try:
            until(lines.read_text)
            for count, (typed, completed) in enumerate(TYPED, 2):
                os.write(keyboard, f"{typed}\t\x14".encode())
                until(lambda count=count: lines.read_text().count("\n") == count)
                assert lines.read_text().split()[-1] == completed
        finally:
            zsh.kill()
            os.close(keyboard)
            os.close(terminal)


def test_the_unit_s_command_is_one_that_the_program_takes(prefix, shell):
    unit = (prefix / "lib/systemd/system/ingle.service").read_text()
    flags = re.search(r'"INGLE_FLAGS=(.*)"', unit)[1]
    command = re.search(r"ExecStart=(.*)", unit)[1].replace("$INGLE_FLAGS", flags).split()
    done = attempt(*command, "--port", 0, env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 1 and command[-1] in done.stderr and "HF_HUB_OFFLINE" in done.stderr
