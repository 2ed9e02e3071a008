"""Downloads and the cache, against a hub on loopback, with huggingface_hub as the other party."""

import json
import os
import random
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from huggingface_hub import close_session, scan_cache_dir, snapshot_download, try_to_load_from_cache
from safetensors.numpy import save

from mock_hub import MockHub, Reply, etag
from puppets import asked, puppet
from serving import until
from support import BUILD, INGLE, ROOT, attempt, driver, output

DRIVER = driver("hub_driver")
MODEL = "maker/model"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SIZE = 300_000
TEXT = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
}
FILES = TEXT | {WEIGHTS: random.Random(0).randbytes(SIZE)}
SHARDS = {f"model-0000{n}-of-00002.safetensors": bytes([n]) * 1000 for n in (1, 2)}
CLUTTER = {
    name: name.encode()
    for name in [
        "README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json",
        "onnx/model.onnx", "original/model.safetensors", "modeling.py", "model.gguf",
    ]
}  # fmt: skip


def index_of(*shards):
    return {INDEX: json.dumps({"weight_map": dict(enumerate(shards))}).encode()}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No setting of the user's reaches these tests."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "XDG_", "TRANSFORMERS_")) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "120")  # a reply that is held must not time out
    monkeypatch.chdir(tmp_path)
    close_session()  # it remembers the proxy settings
    yield tmp_path
    close_session()


@pytest.fixture
def cache(home):
    return home / ".cache/huggingface/hub"


@pytest.fixture(autouse=True)
def hub(home, monkeypatch):
    server = MockHub()
    server.publish(MODEL, FILES | CLUTTER)
    monkeypatch.setenv("HF_ENDPOINT", server.url + "/")
    yield server
    server.close()


@pytest.fixture
def dead_end():
    """The URL of a port that is ours and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def resolve(name=MODEL, *flags, **env):
    return Path(output(DRIVER, name, *flags, env=env).strip())


def refusal(name=MODEL, *flags, **env):
    done = attempt(DRIVER, name, *flags, env=env)
    assert done.returncode == 1, done.stderr
    return done.stderr.splitlines()[-1]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def python_fetch(hub, cache, **settings):
    folder = snapshot_download(MODEL, cache_dir=cache, endpoint=hub.url, token=False, **settings)
    return Path(folder)


def blob(cache, name=WEIGHTS, suffix=""):
    return cache / "models--maker--model/blobs" / (etag(name, FILES[name]) + suffix)


def ranges(hub):
    return [request.headers.get("range") for request in hub.downloads(WEIGHTS)]


def status(code, **headers):
    return lambda _: Reply(code, headers={k.replace("_", "-"): v for k, v in headers.items()})


def changed(**fields):
    return lambda reply: replace(reply, **fields)


# What is fetched


MORE_TEXT = {
    "modules.json": b"[]",
    "1_Pooling/config.json": b'{"pooling": 1}',
    "2_Dense/config.json": b'{"dense": 1}',
    "chat_template.json": b'{"chat_template": ""}',
    "processor_config.json": b'{"chat_template": "x"}',
    "additional_chat_templates/tool use #1 é.jinja": b"tools",
    "added_tokens.json": b'{"<a>": 7}',
    "special_tokens_map.json": b"",
}


@pytest.mark.parametrize(
    "needed, unneeded",
    [
        (FILES | MORE_TEXT, {}),
        (TEXT | SHARDS | index_of(*SHARDS, *SHARDS), {"model-fp32.safetensors": b"x"}),
        (TEXT | {"a/w.safetensors": b"w"} | index_of("a/w.safetensors"), {}),
        (TEXT | SHARDS, {}),
        (FILES | index_of(*SHARDS), {}),
        ({"config.json": b"{}", WEIGHTS: b"w"}, {}),
    ],
    ids=["single", "indexed", "nested", "unindexed", "stale-index", "no-tokenizer"],
)
def test_takes_only_what_it_needs_and_only_once(hub, needed, unneeded):
    hub.publish(MODEL, needed | unneeded | CLUTTER)
    folder = resolve()
    assert contents(folder) == needed
    assert sorted(r.name for r in hub.downloads()) == sorted(n for n in needed if needed[n])
    hub.requests.clear()
    assert resolve() == folder and not hub.requests


@pytest.mark.parametrize(
    "files",
    [
        FILES | {"additional_chat_templates/tool_use.jinja": b"tools"},
        TEXT | SHARDS | index_of(*SHARDS),
    ],
)
def test_a_mirror_without_the_api(hub, files):
    hub.publish(MODEL, files | CLUTTER)
    hub.has_api = False
    assert contents(resolve()) == files


def test_a_mirror_that_describes_another_commit(hub):
    stale = {"sha": "0" * 40, "siblings": [{"rfilename": "pytorch_model.bin"}]}
    hub.spoil("", lambda _: Reply(200, json.dumps(stale).encode()), kind="api")
    folder = resolve()
    assert contents(folder) == FILES and folder.name == hub.refs[MODEL, "main"]


def test_text_first_and_weights_later(hub):
    assert contents(resolve(MODEL, "text")) == TEXT
    assert "partly" in refusal(HF_HUB_OFFLINE="1")
    hub.publish(MODEL, FILES | {"config.json": b"{}"})
    assert contents(resolve()) == FILES
    assert len(hub.downloads()) == len(FILES)


def test_a_repository_that_is_only_a_tokenizer(hub):
    hub.publish(MODEL, {"tokenizer.json": b"{}"})
    assert contents(resolve(MODEL, "text")) == {"tokenizer.json": b"{}"}


def test_revisions(hub, cache):
    commit = hub.publish(MODEL, FILES | {"config.json": b"{}"}, "refs/pr/1")
    assert resolve(f"{MODEL}@{commit}").name == commit
    assert not (cache / "models--maker--model/refs").exists()
    assert resolve(f"{MODEL}@refs/pr/1").name == commit != resolve().name
    assert python_fetch(hub, cache, revision="refs/pr/1", local_files_only=True).name == commit
    assert len(hub.downloads(WEIGHTS)) == 1


def test_a_pinned_commit_is_never_swapped(hub):
    hub.refs[MODEL, "0" * 40] = hub.refs[MODEL, "main"]
    assert "in place of" in refusal(f"{MODEL}@{'0' * 40}") and not hub.downloads()


def test_a_bare_404_is_not_remembered(hub):
    hub.has_api = False
    hub.spoil("tokenizer.json", status(404), method="HEAD", kind="resolve")
    assert "tokenizer.json" not in contents(resolve())
    assert contents(resolve()) == FILES


def test_refresh_takes_what_changed(hub):
    old = resolve()
    newer = FILES | {"config.json": b'{"newer": true}'}
    hub.publish(MODEL, newer)
    hub.requests.clear()
    assert resolve() == old
    assert contents(resolve(MODEL, "refresh")) == contents(resolve()) == newer
    assert [request.name for request in hub.downloads()] == ["config.json"]


def test_a_failed_refresh_leaves_the_old_revision_in_use(hub):
    old = resolve()
    hub.publish(MODEL, FILES | {WEIGHTS: b"newer"})
    hub.spoil(WEIGHTS, status(403))
    assert "HTTP 403" in refusal(MODEL, "refresh")
    assert resolve(HF_HUB_OFFLINE="1") == old


def test_refresh_mends_a_file_that_was_cut_short(cache):
    resolve()
    os.truncate(blob(cache), 10)
    assert contents(resolve(MODEL, "refresh")) == FILES


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
@pytest.mark.parametrize("has_moved", [False, True])
def test_refresh_mends_a_file_of_the_right_size(hub, cache, name, has_moved):
    resolve()
    blob(cache, name).write_bytes(FILES[name][:-1] + b"?")
    assert f"{name} is damaged" in refusal(MODEL, "refresh", HF_HUB_OFFLINE="1")
    if has_moved:
        hub.publish(MODEL, FILES)
    hub.requests.clear()
    assert f"{name} is damaged" in attempt(DRIVER, MODEL, "refresh").stderr
    assert contents(resolve()) == FILES and [it.name for it in hub.downloads()] == [name]


def test_refresh_says_that_it_replaces_a_file_that_is_no_link():
    path = resolve() / "chat_template.jinja"
    path.unlink()
    path.write_text("edited")
    assert "chat_template.jinja is damaged" in attempt(DRIVER, MODEL, "refresh").stderr
    assert contents(path.parent) == FILES


def test_refresh_removes_what_was_abandoned_long_ago(cache):
    resolve()
    old, recent = (blob(cache).with_name(f"{digit * 64}.incomplete") for digit in "01")
    recent.touch()
    old.touch()
    os.utime(old, (0, 0))
    resolve(MODEL, "refresh")
    assert recent.exists() and not old.exists()


def test_completes_from_the_branch_if_the_cached_commit_is_gone(hub):
    del hub.refs[MODEL, resolve(MODEL, "text").name]
    commit = hub.publish(MODEL, FILES)
    assert resolve().name == commit


# Sharing the cache


def test_python_finds_what_we_fetched(hub, cache):
    folder = resolve()
    assert os.readlink(folder / WEIGHTS) == f"../../blobs/{blob(cache).name}"
    assert python_fetch(hub, cache, local_files_only=True) == folder.resolve()
    absent = try_to_load_from_cache(MODEL, INDEX, cache_dir=cache)
    assert absent is not None and not isinstance(absent, str)
    report = scan_cache_dir(cache)
    assert not report.warnings and report.size_on_disk == sum(map(len, FILES.values()))
    hub.requests.clear()
    python_fetch(hub, cache)
    assert {request.name for request in hub.downloads()} == set(CLUTTER)


@pytest.mark.parametrize("keep_listing", [True, False])
@pytest.mark.parametrize("patterns", [None, ["*.json", "*.jinja", "model*.safetensors"]])
def test_we_find_what_python_fetched(hub, cache, patterns, keep_listing):
    folder = python_fetch(hub, cache, allow_patterns=patterns)
    if not keep_listing:  # as older releases leave it
        shutil.rmtree(folder.parent.parent / "trees")
    hub.requests.clear()
    assert resolve().samefile(folder) and not hub.requests


@pytest.mark.parametrize("keep_listing", [True, False])
def test_a_template_that_python_left_out(hub, cache, dead_end, keep_listing):
    folder = python_fetch(hub, cache, allow_patterns=["*.json", WEIGHTS])
    if not keep_listing:
        shutil.rmtree(folder.parent.parent / "trees")
    assert resolve(HF_ENDPOINT=dead_end).samefile(folder)
    assert "may lack" in attempt(DRIVER, MODEL, env={"HF_ENDPOINT": dead_end}).stderr
    hub.requests.clear()
    hub.spoil("", status(503), kind="api")
    assert resolve().samefile(folder) and len(hub.requests) == 1
    assert contents(resolve()).items() >= FILES.items()
    assert [request.name for request in hub.downloads()] == ["chat_template.jinja"]


@pytest.mark.parametrize("index", [{}, index_of(*SHARDS)], ids=["unindexed", "indexed"])
def test_completes_half_a_model(hub, cache, index):
    _, second = SHARDS
    hub.publish(MODEL, TEXT | SHARDS | index)
    python_fetch(hub, cache, ignore_patterns=[second])
    hub.requests.clear()
    assert contents(resolve()) == TEXT | SHARDS | index
    assert [request.name for request in hub.downloads()] == [second]


def test_a_ref_saved_with_a_line_ending(hub, cache):
    folder = resolve()
    (cache / "models--maker--model/refs/main").write_text(folder.name + "\r\n")
    assert resolve(HF_HUB_OFFLINE="1") == folder


def start_and_await_weights():
    process = subprocess.Popen([DRIVER, MODEL], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert any(line.startswith(b"progress model.safetensors") for line in process.stderr)
    return process


def test_two_processes_download_once(hub, cache):
    release = threading.Event()
    hub.spoil(WEIGHTS, changed(cut_at=1000, hold=release))
    processes = [start_and_await_weights(), start_and_await_weights()]
    assert not blob(cache).exists() and not list(cache.rglob(WEIGHTS))
    release.set()
    for process in processes:
        assert contents(Path(process.communicate()[0].decode().strip())) == FILES
    assert len(hub.downloads()) == len(FILES)


def test_waits_for_the_lock_that_python_holds(hub, cache):
    with FileLock(cache / ".locks/models--maker--model" / blob(cache, suffix=".lock").name):
        process = start_and_await_weights()
        blob(cache).write_bytes(FILES[WEIGHTS])
    process.communicate()
    assert process.returncode == 0 and not hub.downloads(WEIGHTS)


def test_list(hub, cache):
    assert output(DRIVER, "list") == ""
    hub.publish("maker-b/model", FILES)
    whole = resolve()
    hub.spoil(WEIGHTS, status(403))
    refusal("maker-b/model")
    (cache / "datasets--maker--data").mkdir()
    (cache / "models--maker--empty").mkdir()
    partial, complete = (line.split("\t") for line in output(DRIVER, "list").splitlines())
    assert complete == [MODEL, "llama", str(sum(map(len, FILES.values()))), "complete", str(whole)]
    assert partial[:2] == ["maker-b/model", "llama"] and partial[3] == "partial"


def share(cache, model):
    """Has huggingface_hub move a model's weights to the store that repositories share."""
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    link = resolve(model).parents[1] / "blobs" / blob(cache).name
    assert publish_blob_to_shared_store(
        blob_path=str(link), xet_hash="ab" * 32, cache_dir=cache, expected_size=SIZE
    )
    return link.resolve()


@pytest.mark.parametrize("has_list", [True, False])
def test_rm_frees_a_shared_file_with_its_last_user(hub, cache, has_list):
    hub.publish("maker/twin", FILES)
    stored, same = share(cache, MODEL), share(cache, "maker/twin")
    assert stored == same and stored.parents[1] == cache.resolve() / "blobs"
    if not has_list:
        stored.with_suffix(".refs").unlink()
    sizes = {repo.repo_id: repo.size_on_disk for repo in scan_cache_dir(cache).repos}
    assert {it["id"]: it["bytes"] for it in json.loads(output(INGLE, "list", "--json"))} == sizes
    output(INGLE, "rm", MODEL)
    assert contents(resolve("maker/twin", HF_HUB_OFFLINE="1")) == FILES
    output(INGLE, "rm", "maker/twin")
    assert not stored.exists() and scan_cache_dir(cache).size_on_disk == 0


@pytest.mark.parametrize("moved", ["blobs", "models--maker--twin"])
def test_rm_with_a_part_of_the_cache_on_another_disk(hub, home, cache, moved):
    hub.publish("maker/twin", FILES)
    stored, _ = share(cache, MODEL), share(cache, "maker/twin")
    link = cache / "models--maker--twin/blobs" / blob(cache).name
    link.unlink()
    link.symlink_to(stored)
    (cache / moved).rename(home / "disk")
    (cache / moved).symlink_to(home / "disk")
    output(INGLE, "rm", MODEL)
    assert contents(resolve("maker/twin", HF_HUB_OFFLINE="1")) == FILES
    output(INGLE, "rm", "maker/twin")
    assert not stored.exists()


def test_rm_leaves_a_file_of_the_users_that_a_blob_links_to(home, cache):
    resolve()
    own = home / "blobs/ab" / ("ab" * 32)
    own.parent.mkdir(parents=True)
    blob(cache).rename(own)
    blob(cache).symlink_to(own)
    output(INGLE, "rm", MODEL)
    assert own.read_bytes() == FILES[WEIGHTS]


def test_a_shared_file_is_mended_for_all(hub, cache):
    hub.publish("maker/twin", FILES)
    stored, _ = share(cache, MODEL), share(cache, "maker/twin")
    stored.chmod(0o600)
    stored.write_bytes(bytes(SIZE))
    resolve(MODEL, "refresh")
    assert contents(resolve()) == contents(resolve("maker/twin")) == FILES


# Settings


@pytest.mark.parametrize(
    "env, expected",
    [
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/a home"}, "a home/hub"),
        ({"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "~/old"}, "old"),
        ({"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "~/new"}, "new"),
    ],
)
def test_where_the_cache_is(home, env, expected):
    assert resolve(**env).parents[2] == home / expected


def test_offline(hub):
    assert "HF_HUB_OFFLINE" in refusal(HF_HUB_OFFLINE="True") and not hub.requests
    folder = resolve(HF_HUB_OFFLINE="0")
    hub.requests.clear()
    assert resolve(MODEL, "refresh", HF_HUB_OFFLINE="1") == folder and not hub.requests


@pytest.mark.parametrize("source", ["HF_TOKEN", "HF_TOKEN_PATH", "file"])
def test_the_token_reaches_the_hub_alone(hub, home, source):
    hub.token = "hf_test"
    (home / "token").write_text("\ufeffhf_test\r\n")
    env = {"HF_TOKEN": "hf_test\n", "HF_TOKEN_PATH": "~/token"}
    resolve(**({source: env[source]} if source in env else {"HF_HOME": str(home)}))
    sent = {(r.at_storage, r.headers.get("authorization")) for r in hub.requests}
    assert sent == {(False, "Bearer hf_test"), (True, None)}


@pytest.mark.parametrize("has_api", [True, False])
def test_an_expired_token_is_dropped(hub, has_api):
    hub.has_api, hub.expired = has_api, "hf_old"
    done = attempt(DRIVER, MODEL, env={"HF_TOKEN": "hf_old"})
    assert done.returncode == 0 and done.stderr.count("refused your token") == 1
    assert sum("authorization" in request.headers for request in hub.requests) == 1
    assert "the hub refused it" in refusal("maker/private", HF_TOKEN="hf_old")


def test_a_token_cannot_add_a_header(hub):
    message = refusal(HF_TOKEN="hf_test\r\nX-Other: 1")
    assert "HF_TOKEN" in message and "hf_test" not in message and not hub.requests


def test_a_proxy(hub, dead_end):
    assert contents(resolve(HF_ENDPOINT=dead_end, http_proxy=hub.url)) == FILES
    assert "check the network" in refusal(MODEL, "refresh", http_proxy=dead_end)
    resolve(MODEL, "refresh", http_proxy=dead_end, no_proxy="127.0.0.1")


def test_certificates(home, monkeypatch):
    variables = ["CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"]
    (home / "names").write_text(
        "[req]\ndistinguished_name=d\nx509_extensions=e\n[d]\n[e]\nsubjectAltName=IP:127.0.0.1\n"
    )
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -config names -keyout key -out cert"
    output("openssl", *request.split())
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    secure = MockHub(tls)
    secure.publish(MODEL, FILES)
    monkeypatch.setenv("HF_ENDPOINT", secure.url)
    for name in variables:
        monkeypatch.delenv(name, raising=False)
    assert "set CURL_CA_BUNDLE" in refusal() and not secure.requests
    for name in variables:
        assert contents(resolve(MODEL, "refresh", **{name: "cert"})) == FILES
    secure.close()


# Faults on the way


def test_progress():
    lines = [line.split() for line in attempt(DRIVER, MODEL).stderr.splitlines()]
    for name, data in FILES.items():
        reports = [(int(done), int(total)) for _, file, done, total in lines if file == name]
        assert reports == sorted(reports) and reports.count((len(data), len(data))) == 1


def test_resumes_after_dropped_connections(hub):
    hub.spoil(WEIGHTS, *[changed(cut_at=1000)] * 7)
    assert contents(resolve()) == FILES
    assert ranges(hub) == [None] + [f"bytes={n}000-" for n in range(1, 8)]


def test_resumes_after_silence(hub):
    release = threading.Event()
    hub.spoil(WEIGHTS, changed(cut_at=1, hold=release))

    def run_that_meets_the_fault():
        """With so short a limit, ingle gives up on a hub that is late with its first reply."""
        done = attempt(DRIVER, MODEL, env={"HF_HUB_DOWNLOAD_TIMEOUT": "1"})
        assert ranges(hub) or "too slow" in done.stderr, done.stderr
        return ranges(hub) and done

    done = until(run_that_meets_the_fault)
    assert done.returncode == 0 and contents(Path(done.stdout.decode().strip())) == FILES
    assert ranges(hub) == [None, "bytes=1-"]
    release.set()


def test_resumes_after_a_cancellation(hub, cache):
    release = threading.Event()
    hub.spoil(WEIGHTS, changed(cut_at=1000, hold=release))
    assert "cancelled" in refusal(MODEL, "cancel=1000")
    release.set()
    assert blob(cache, suffix=".incomplete").stat().st_size == 1000
    assert contents(resolve()) == FILES and ranges(hub) == [None, "bytes=1000-"]
    assert not list(cache.rglob("*.incomplete"))


@pytest.mark.parametrize(
    "left, expected",
    [
        (FILES[WEIGHTS], []),
        (b"wrong", ["bytes=5-", None]),
        (bytes(SIZE), [None]),
        (FILES[WEIGHTS] + b"more", [None]),
    ],
    ids=["whole", "damaged", "whole-but-damaged", "too-long"],
)
def test_what_an_earlier_attempt_left(hub, cache, left, expected):
    blob(cache).parent.mkdir(parents=True)
    blob(cache, suffix=".incomplete").write_bytes(left)
    assert contents(resolve()) == FILES and ranges(hub) == expected


def test_a_server_that_cannot_resume(hub):
    hub.spoil(WEIGHTS, changed(cut_at=1000), lambda _: Reply(200, FILES[WEIGHTS]))
    assert contents(resolve()) == FILES and len(ranges(hub)) == 2


def test_tries_again_after_transient_failures(hub):
    hub.spoil("", status(503), kind="api")
    hub.spoil("config.json", status(500), method="HEAD", kind="resolve")
    hub.spoil(WEIGHTS, status(429, Retry_After="1"))
    assert contents(resolve()) == FILES


def test_waits_out_a_rate_limit(hub):
    times = []

    def limit(reply):
        times.append(time.monotonic())
        return status(429, RateLimit='"api";r=0;t=1')(reply) if len(times) == 1 else reply

    hub.spoil("", limit, limit, kind="api")
    done = attempt(DRIVER, MODEL)
    assert done.returncode == 0 and "waits 2 s" in done.stderr and times[1] - times[0] >= 1


@pytest.mark.parametrize(
    "headers, words",
    [
        ({"RateLimit": '"api";r=0;t=300'}, "waits 301 s"),
        ({"RateLimit": '"day";r=9;t=9000, "api"; t=55; r=0'}, "waits 56 s"),
        ({"Retry-After": "300"}, "waits 300 s"),
        ({"Retry-After": formatdate(4e9, usegmt=True)}, "try again later"),
    ],
)
def test_a_long_wait_is_announced_and_can_be_cancelled(hub, headers, words):
    hub.spoil("config.json", status(429, **headers), method="HEAD", kind="resolve")
    done = attempt(DRIVER, MODEL, "impatient")
    assert done.returncode == 1 and words in done.stderr
    assert ("cancelled" in done.stderr) == ("waits" in words)
    assert ("progress config.json 0 0" in done.stderr) == ("waits" in words)


@pytest.mark.parametrize(
    "fault, attempts, words",
    [
        (status(403), 1, "HTTP 403"),
        (lambda _: Reply(400, b"not today\n"), 1, "(not today)"),
        (status(429, Retry_After="3600"), 1, "try again later"),
        (status(502), 6, "try again later"),
        (changed(body=bytes(SIZE)), 2, "hash"),
        (changed(body=FILES[WEIGHTS][:-1]), 2, "size"),
        (changed(body=FILES[WEIGHTS] + b"x"), 1, "more than"),
        (status(302, Location="file:///no/such/file"), 1, "protocol"),
        (status(302, Location="?again"), 10, "redirects"),
    ],
    ids=["forbidden", "explained", "limited", "down", "damaged", "short", "long", "file", "loop"],
)
def test_gives_up_and_leaves_no_bad_file(hub, cache, fault, attempts, words):
    hub.spoil(WEIGHTS, *[fault] * 20)
    message = refusal()
    assert words in message and WEIGHTS in message
    assert len(ranges(hub)) == attempts
    assert not list(cache.rglob(WEIGHTS)) and not blob(cache).exists()


def test_small_files_are_verified_too(hub):
    hub.spoil("config.json", *[changed(body=FILES["config.json"].upper())] * 2)
    assert "hash" in refusal()


def test_too_little_disk_is_found_before_the_download(hub):
    def huge(reply):
        return replace(reply, headers=reply.headers | {"X-Linked-Size": 10**18})

    hub.spoil(WEIGHTS, huge, method="HEAD", kind="resolve")
    message = refusal()
    assert "needs 1.0 EB" in message and "HF_HOME" in message and not ranges(hub)


def test_a_disk_that_fills_up_loses_nothing(hub):
    done = attempt("sh", "-c", 'ulimit -f 100 && exec "$@"', "sh", DRIVER, MODEL)
    assert done.returncode == 1 and "free some space" in done.stderr
    assert contents(resolve()) == FILES and ranges(hub)[-1] is not None


def test_running_out_of_memory():
    assert contents(resolve(MODEL, "starve")) == FILES


# Names from the server


def test_listed_names_stay_inside_the_snapshot(hub):
    names = ["../config.json", "1_/../../config.json", "additional_chat_templates/\x1b[2J.jinja"]
    hub.publish(MODEL, FILES | dict.fromkeys([*names, "model\\x.safetensors"], b"x"))
    assert contents(resolve()) == FILES and len(hub.downloads()) == len(FILES)


@pytest.mark.parametrize("shard", ["../x.safetensors", "/x.safetensors", "run.py", 7])
def test_an_index_names_only_shards(hub, shard):
    hub.publish(MODEL, TEXT | index_of(shard) | {str(shard): b"x"})
    assert "inside the model's folder" in refusal() and not hub.downloads(str(shard))


def test_commits_and_hashes_are_not_paths(hub, home):
    hub.spoil("", changed(body=b'{"sha": "../../../x"}'), kind="api")
    assert "no valid commit" in refusal() and not contents(home)
    bad = status(302, X_Linked_Etag="../../../x", X_Linked_Size="1", Location="/")
    hub.spoil(WEIGHTS, bad, method="HEAD", kind="resolve")
    assert "no valid size and hash" in refusal()


# Messages


@pytest.mark.parametrize(
    "files, words",
    [
        ({"mmproj.gguf": b"x"}, ["no GGUF model"]),
        ({"adapter_config.json": b"{}"}, ["an adapter", "--lora"]),
        (TEXT | {"pytorch_model.bin": b"x"}, ["pickle", "safetensors"]),
        ({"adapter_model.safetensors": b"x"}, ["no model*.safetensors"]),
        ({WEIGHTS: b"x"}, ["no config.json"]),
    ],
)
def test_what_is_not_a_model_is_refused_before_any_download(hub, files, words):
    hub.publish(MODEL, files)
    message = refusal()
    assert all(word in message for word in [MODEL, *words]) and not hub.downloads()


def runnable():
    return contents(puppet({asked(): "Hello."}))


def with_config(**changes):
    return {"config.json": json.dumps(json.loads(runnable()["config.json"]) | changes).encode()}


UNKNOWN_NAMES = json.dumps({"weight_map": {"model.decoder.layers.0.x": WEIGHTS}}).encode()
UNRUNNABLE = {
    "quagga": lambda: with_config(model_type="quagga"),
    "hqq": lambda: with_config(quantization_config={"quant_method": "hqq"}),
    "longrope": lambda: with_config(rope_scaling={"rope_type": "longrope"}),
    "model.decoder.": lambda: {INDEX: UNKNOWN_NAMES},
    "Unigram": lambda: {"tokenizer.json": b'{"model": {"type": "Unigram"}}'},
    "no tokenizer.json": lambda: {"tokenizer.json": None},
}


@pytest.mark.parametrize("cause", UNRUNNABLE)
def test_what_cannot_run_is_refused_before_its_weights(hub, home, cause):
    files = runnable() | UNRUNNABLE[cause]()
    hub.publish(MODEL, {name: data for name, data in files.items() if data})
    (home / "text").write_text("Some words.")
    commands = [["pull"], ["run", "Hi"], ["serve", "--port", 0], ["eval", "--text", "text"]]
    for command in [*commands, ["quantize", "-o", "out", "--calibration", "text"]]:
        done = attempt(INGLE, *command, "--model", MODEL)
        assert done.returncode == 1 and cause in done.stderr and not hub.downloads(WEIGHTS)


def test_a_single_file_is_refused_by_its_header(hub, cache):
    files, never = runnable(), threading.Event()
    weights = save({"model.decoder.layers.0.x": np.zeros(SIZE, np.float32)}, {"format": "pt"})
    hub.publish(MODEL, files | {WEIGHTS: weights})
    hub.spoil(WEIGHTS, changed(cut_at=1000, hold=never))
    done = attempt(INGLE, "pull", MODEL, timeout=100)
    never.set()
    assert done.returncode == 1 and "such as model.decoder." in done.stderr
    assert len(hub.downloads(WEIGHTS)) == 1 and not list(cache.rglob("*.incomplete"))


def test_so_is_a_draft_model_and_one_that_does_not_fit(hub):
    hub.publish(MODEL, runnable() | UNRUNNABLE["quagga"]())
    hub.publish("maker/huge", runnable() | with_config(hidden_size=1 << 18, vocab_size=1 << 22))
    for flags, cause in [
        (["--model", puppet({asked(): "Hello."}), "--draft-model", MODEL], "quagga"),
        (["--model", "maker/huge"], "do not fit"),
    ]:
        done = attempt(INGLE, "serve", "--port", 0, "--device", "cpu", *flags)
        assert done.returncode == 1 and cause in done.stderr and not hub.downloads(WEIGHTS)
    assert json.loads(output(INGLE, "list", "--json"))[1]["state"] == "unsupported"


def test_another_tokenizer_makes_a_model_worth_its_weights(hub):
    hub.publish(MODEL, {k: v for k, v in runnable().items() if k != "tokenizer.json"})
    other = ["--model", MODEL, "--tokenizer", puppet({asked(): "Hello."})]
    assert output(INGLE, "run", "Hi", *other) == "Hello.\n" and output(INGLE, "pull", *other)


def test_an_update_that_cannot_run_leaves_the_old_revision_in_use(hub):
    hub.publish(MODEL, runnable())
    output(INGLE, "pull", MODEL)
    hub.publish(MODEL, runnable() | UNRUNNABLE["hqq"]())
    assert attempt(INGLE, "pull", MODEL).returncode == 1
    assert output(INGLE, "run", "Hi", "--model", MODEL) == "Hello.\n"


@pytest.mark.parametrize("names", [[], ["config.json"]])
def test_pull_fails_for_a_folder_that_holds_no_model(home, names):
    (home / "empty").mkdir()
    for name in names:
        (home / "empty" / name).write_bytes(runnable()[name])
    done = attempt(INGLE, "pull", "./empty")
    assert (done.returncode, done.stdout) == (1, b"") and "./empty" in done.stderr


def test_the_program_prints_a_notice(hub):
    hub.publish(MODEL, runnable())
    hub.expired = "hf_old"
    for command in ["run", "Hi"], ["pull"]:
        done = attempt(INGLE, *command, "--model", MODEL, env={"HF_TOKEN": "hf_old"})
        assert done.returncode == 0 and "refused your token" in done.stderr


@pytest.mark.slow  # Python cannot load a library that was built with a sanitizer
def test_python_warns_and_reports_only_files(hub):
    hub.publish(MODEL, runnable())
    hub.spoil("", status(429, Retry_After="1"), kind="api")
    script = f"import ingle; ingle.LLM({MODEL!r}, on_progress=lambda file, *_: print(file))"
    env = {"INGLE_LIBRARY_FOLDER": str(BUILD), "PYTHONPATH": str(ROOT / "python")}
    done = attempt(sys.executable, "-c", script, env=env)
    assert done.returncode == 0 and "Warning: The hub has reached its rate limit" in done.stderr
    assert {WEIGHTS} <= set(done.stdout.decode().splitlines()) <= set(runnable())


def test_an_unfinished_upload(hub):
    hub.publish(MODEL, TEXT | SHARDS | index_of(*SHARDS, "late.safetensors"))
    assert "late.safetensors, which the repository lacks" in refusal()


@pytest.mark.parametrize("has_api", [True, False])
def test_refusals_of_the_hub(hub, has_api):
    hub.has_api = has_api
    assert "check the spelling" in refusal("maker/modle")
    assert "no revision v9" in refusal(f"{MODEL}@v9")
    hub.token = "hf_right"
    assert "gated; accept its terms" in refusal() and "set HF_TOKEN" in refusal()
    assert "check that your token" in refusal(HF_TOKEN="hf_wrong")
    assert not hub.downloads()


def test_a_wrong_endpoint(hub, dead_end):
    assert "check the network" in refusal(HF_ENDPOINT=dead_end)
    assert "HF_ENDPOINT must be" in refusal(HF_ENDPOINT="mirror")
    page = [lambda _: Reply(200, b"<html>Log in</html>")]
    hub.spoil("", *page, kind="api")
    hub.spoil("config.json", *page, method="HEAD", kind="resolve")
    assert "login page" in refusal()


def test_a_cache_that_cannot_be_written(home):
    (home / "file").touch()
    assert "a folder that you can write to" in refusal(HF_HOME="file")
    assert "longer than" in refusal(HF_HOME="x/" * 2000)


def test_folders(hub, home):
    (home / MODEL).mkdir(parents=True)
    assert resolve() == Path(MODEL) and resolve(f"~/{MODEL}") == home / MODEL
    assert "no config.json" in refusal(MODEL, "refresh")
    (home / MODEL / "config.json").touch()
    assert resolve(MODEL, "refresh") == Path(MODEL)
    for name in (WEIGHTS, "m.gguf"):
        (home / name).touch()
    assert "give the model's folder" in refusal(WEIGHTS) and resolve("m.gguf") == Path("m.gguf")
    assert not hub.requests
    assert "no folder has that name" in refusal("maker/modle", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    "name",
    ["", "model", "./a", "../a", "/a", "~/a", "a/b/c", "a/", "a/b@", "a/b@../c", "a--b/c", "a/b?c"]
    + [pytest.param("a/" + "b" * 5000, id="long")],
)
def test_a_mistyped_path_never_reaches_the_hub(hub, name):
    assert "there is no folder" in refusal(name) and not hub.requests
