"""The .deb, the wheel and a git URL, each used outside the checkout."""

import shutil
import sys

import pytest

from puppets import asked, puppet
from support import ROOT, output

MODEL = puppet({asked("Ping"): "Pong."})
# pip compiles everything again, so it is told to be quick about it.
QUICK = {"SKBUILD_CMAKE_BUILD_TYPE": "None", "CMAKE_ARGS": "-DINGLE_CUDA=OFF"}


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("INGLE_LIBRARY_FOLDER", raising=False)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output(ROOT / "scripts/package", folder, env=QUICK, timeout=1200)
    return folder


def assert_pip_gives_a_working_package(source, venv):
    output(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    output(*pip, "install", source, env=QUICK, timeout=1200)
    assert output(venv / "bin/ingle", "run", "Ping", "-m", MODEL).strip() == "Pong."
    script = f"import ingle; print(ingle.LLM('{MODEL}').chat('Ping'))"
    assert output(venv / "bin/python", "-c", script) == "Pong.\n"
    assert list(venv.glob("lib/*/site-packages/ingle/py.typed"))


def test_the_deb(packages, tmp_path):
    (deb,) = packages.glob("*.deb")
    output("dpkg-deb", "--extract", deb, tmp_path)
    assert output(tmp_path / "usr/bin/ingle", "run", "Ping", "-m", MODEL).strip() == "Pong."
    needs = output("dpkg-deb", "--field", deb, "Depends")
    assert "libjson-c" in needs and "libevent" in needs
    assert (tmp_path / "usr/share/zsh/vendor-completions/_ingle").exists()


def test_the_wheel(packages, tmp_path):
    (wheel,) = packages.glob("*-py3-none-manylinux*.whl")
    assert_pip_gives_a_working_package(wheel, tmp_path / "venv")
    (program,) = tmp_path.glob("venv/lib/*/site-packages/ingle/_native/ingle")
    (line,) = (line for line in output("ldd", program).splitlines() if "libjson-c" in line)
    assert str(tmp_path) in line


def test_a_git_url(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build-*", "dist", "__pycache__", "tests", "build")
    shutil.copytree(ROOT, tmp_path / "repository", ignore=ignored)
    git = ["git", "-C", "repository", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in ["init", "add .", "commit --no-gpg-sign -m all"]:
        output(*git, *words.split())
    assert_pip_gives_a_working_package(f"git+file://{tmp_path}/repository", tmp_path / "venv")
