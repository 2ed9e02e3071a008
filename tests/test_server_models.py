"""`ingle serve` with no model, and the commands that decide what it offers."""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from http.client import IncompleteRead
from pathlib import Path

import anthropic
import openai
import pytest
from safetensors.numpy import load_file, save_file

from mock_hub import MockHub
from puppets import asked, puppet
from serving import (
    CHAT,
    EMBED,
    RUNNING,
    TEXT,
    WAITING,
    begin_reply,
    error_of,
    message,
    read_reply,
    serve,
    until,
    user,
)
from support import INGLE, attempt, output, real_model
from test_cuda_host import fake, with_kernels

# However slowly a test runs, the server must not give up on a stream that is not read.
PATIENT = ["--idle-timeout", 86400, "--device", "cpu", "--threads", 1]
FITS_ONE = [*PATIENT, "--kv-cache-size", "500MB", "--memory-budget", "800MB"]
FITS_TWO = [*FITS_ONE, "--memory-budget", "1400MB"]


def speaker(name):
    replies = dict.fromkeys([asked(), asked(thinking=False)], f"I am {name}.")
    return puppet(replies | {asked("sing"): "la " * 20}, context=65536)


@pytest.fixture(scope="module")
def real():
    """Its scope has it found before the cache is moved."""
    return real_model()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    mock = MockHub()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield mock
    mock.close()


def link(*names):
    for name in names:
        assert output(INGLE, "link", speaker(name), name) == f"{name}\n"


def link_copy(folder, name):
    output(INGLE, "link", shutil.copytree(speaker(name), folder))
    return folder


def rename_link(name, new_name):
    """In one step, so that the server never finds `new_name` absent."""
    links = Path(os.environ["HF_HUB_CACHE"]) / ".ingle-links"
    (links / name).replace(links / new_name)


def ask_for(server, model):
    return server.send(CHAT, {"model": model, "messages": user("Who?")})


def answer_on(connection):
    with connection:
        reply = read_reply(connection)
    assert reply.status == 200, reply.text
    return reply.data["choices"][0]["message"]["content"]


def publish(hub, model, name):
    hub.publish(model, {file.name: file.read_bytes() for file in speaker(name).iterdir()})


def say(server, model):
    reply = server.post(CHAT, model=model, messages=user("Who?"))
    assert reply["model"] == model
    return reply["choices"][0]["message"]["content"]


def states(server):
    return {model["id"]: model["status"] for model in server.ask("/v1/models").data["data"]}


def measured(server, name):
    return {s.labels["model_name"]: s.value for s in server.samples() if s.name == name}


@contextlib.contextmanager
def holding(server, model):
    """A stream that nobody reads, and so never ends."""
    body = {"model": model, "messages": user("sing"), "stream": True, "logprobs": True}
    with server.connect(message(CHAT, body), window=1024) as line, begin_reply(line) as reply:
        assert reply.status == 200
        yield


@contextlib.contextmanager
def loading(server, folder):
    """A request whose load is stuck in reading modules.json, a pipe, until the block ends."""

    def reach_reader():
        try:
            return os.open(folder / "modules.json", os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            assert error.errno == errno.ENXIO
            return None

    os.mkfifo(folder / "modules.json")
    connection = ask_for(server, folder.name)
    pipe = until(reach_reader)
    try:
        yield connection
    finally:
        os.close(pipe)


def refusal(*words):
    done = attempt(INGLE, *words)
    assert done.returncode != 0 and done.stdout == b""
    return done.stderr


# ---- The commands


def test_a_link_names_a_folder_and_rm_leaves_the_folder(tmp_path, monkeypatch):
    folder = shutil.copytree(speaker("a"), tmp_path / "mine")
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.chdir(folder)
    assert output(INGLE, "link", ".") == output(INGLE, "link", f"{folder}/") == "mine\n"
    monkeypatch.chdir("/")
    [row] = json.loads(output(INGLE, "list", "--json"))
    assert (row["id"], row["state"], row["folder"]) == ("mine", "ready", str(folder))
    assert f"ready  -> {folder}\n" in output(INGLE, "list")
    assert output(INGLE, "run", "Who?", "--model", "mine") == "I am a.\n"
    assert "already stands for" in refusal("link", speaker("b"), "mine")
    for path in (folder, "mine/", "mine/.", "../mine", ".ingle-links", ".", ""):
        assert "there is no model" in refusal("rm", path)
    output(INGLE, "rm", "mine")
    assert output(INGLE, "list") == ""
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files


def test_what_cannot_be_linked(tmp_path):
    for name in ("a/b", "../x", ".x", "x@main", "a b", "", "x" * 201):
        assert "cannot be a model's name" in refusal("link", speaker("a"), name)
    assert "not a folder" in refusal("link", tmp_path / "absent")
    assert "config.json" in refusal("link", tmp_path)
    broken = shutil.copytree(speaker("a"), tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 5000)
    assert "model.safetensors" in refusal("link", broken)
    assert output(INGLE, "list") == ""


def test_a_link_whose_folder_is_gone(tmp_path):
    output(INGLE, "link", shutil.copytree(speaker("a"), tmp_path / "mine"))
    shutil.rmtree(tmp_path / "mine")
    assert "incomplete" in output(INGLE, "list")
    assert "is gone" in refusal("run", "Who?", "--model", "mine")
    output(INGLE, "rm", "mine")


def test_rm_deletes_a_download_and_follows_no_link(hub, tmp_path):
    for model in ("maker/a", "maker/b"):
        publish(hub, model, "a")
        snapshot = Path(output(INGLE, "pull", model).strip())
    precious = shutil.copytree(speaker("b"), tmp_path / "precious")
    (snapshot / "elsewhere").symlink_to(precious)
    assert "give maker/b" in refusal("rm", "maker/b@main")
    with open(tmp_path / "cache/.locks/models--maker--b/0.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "being downloaded" in refusal("rm", "maker/b")
    assert "maker/absent" in refusal("rm", "maker/absent", "maker/b")
    assert [folder.name for folder in (tmp_path / "cache").glob("models*")] == ["models--maker--a"]
    assert sorted(os.listdir(precious)) == sorted(os.listdir(speaker("b")))


# ---- Names


@pytest.mark.threads
def test_every_protocol_loads_the_model_that_it_names(hub):
    link("a")
    publish(hub, "maker/b", "b")
    output(INGLE, "pull", "maker/b")
    with serve(None, *FITS_ONE) as server:
        gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        assert states(server) == {"a": "unloaded", "maker/b": "unloaded"}
        context = gpt.models.retrieve("maker/b").context_length
        first = gpt.responses.create(model="a", input="Who?")
        assert (first.model, first.output_text) == ("a", "I am a.")
        reply = claude.messages.create(model="maker/b", messages=user("Who?"), max_tokens=50)
        assert (reply.model, reply.content[0].text) == ("maker/b", "I am b.")
        assert states(server) == {"a": "unloaded", "maker/b": "loaded"}
        assert server.post("/tokenize", model="maker/b", prompt="Hi")["max_model_len"] == context
        # What was stored outlives its model, and another can go on from it.
        assert gpt.responses.retrieve(first.id).model == "a"
        second = gpt.responses.create(model="maker/b", input="Who?", previous_response_id=first.id)
        assert second.output_text == "I am b."
        assert second.usage.input_tokens > 2 * first.usage.input_tokens
        assert server.post(TEXT, model="a", prompt=asked())["choices"][0]["text"] == "I am a."
        assert server.post(EMBED, model="maker/b", input="Hi")["model"] == "maker/b"
        with pytest.raises(anthropic.NotFoundError, match="a, maker/b"):
            claude.messages.create(model="c", messages=user("Who?"), max_tokens=50)
        with pytest.raises(openai.NotFoundError):
            gpt.models.retrieve("c")
        assert measured(server, "ingle_model_loads_total") == {"a": 2, "maker/b": 2}
        assert measured(server, "ingle_generated_tokens_total") == {"a": 16, "maker/b": 16}
        assert measured(server, "ingle_request_seconds_count") == {"a": 2, "maker/b": 3}
        names = re.findall(r"^# TYPE (\S+)", server.ask("/metrics").text, re.M)
        assert len(names) == len(set(names))
        until(lambda: re.search(r"POST /v1/embeddings 200 .* model=maker/b ", server.log()))


def test_a_request_cannot_name_a_path_or_start_a_download(hub, tmp_path, monkeypatch):
    link("a")
    publish(hub, "maker/b", "b")
    shutil.copytree(speaker("b"), tmp_path / "here")
    monkeypatch.chdir(tmp_path)
    paths = [str(speaker("a")), "here", "./here", "a/", "a/../a", "~", "cache/.ingle-links/a"]
    with serve(None, *PATIENT) as server:
        for name in [*paths, "maker/b", "a@main", "shape:qwen3-0.6b", "a\0b", "A", "é" * 5000]:
            error = error_of(server.ask(CHAT, {"model": name, "messages": user("Who?")}), 404)
            assert (error.code, error.param) == ("model_not_found", "model")
        assert server.refusal(CHAT, model=["a"], messages=user("Who?")).param == "model"
        assert error_of(server.ask(CHAT, b"{"), 400).code == "invalid_json"
        assert states(server) == {"a": "unloaded"}
        assert server.post(CHAT, messages=user("Who?"))["model"] == "a"
        link("b")
        assert "a, b" in server.refusal(CHAT, messages=user("Who?")).message
        assert list(states(server)) == ["a", "b"]
    assert hub.requests == []


@pytest.mark.threads
def test_the_catalog_follows_the_commands(hub):
    with serve(None, *PATIENT) as server:
        assert states(server) == {} and server.ask("/health").status == 200
        assert "ingle pull" in error_of(server.ask(CHAT, {"model": "a"}), 404).message
        link("a")
        assert say(server, "a") == "I am a."
        with holding(server, "a"):
            output(INGLE, "rm", "a")
            assert server.ask(CHAT, {"model": "a"}).status == 404
            assert states(server) == {} and measured(server, "ingle_model_loaded") == {"a": 1}
        server.when(lambda now: now["ingle_model_memory_bytes"] == 0)
        for name in ("a", "b"):
            output(INGLE, "link", speaker(name), "same")
            assert say(server, "same") == f"I am {name}."
            output(INGLE, "rm", "same")
        for name in ("a", "b"):
            publish(hub, "maker/model", name)
            output(INGLE, "pull", "maker/model")
            assert say(server, "maker/model") == f"I am {name}."


def test_weights_that_are_written_anew_are_loaded_anew(tmp_path):
    folder = link_copy(tmp_path / "mine", "a")
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    with serve(None) as server:
        assert say(server, "mine") == "I am a."
        before = shard.stat()
        shutil.copyfile(speaker("b") / "model.safetensors", shard)
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert say(server, "mine") == "I am b."
        shard.write_bytes(b"")
        assert shard.name in error_of(server.ask(CHAT, {"model": "mine"}), 404).message
        shutil.copyfile(speaker("a") / "model.safetensors", shard)
        assert say(server, "mine") == "I am a."


def test_a_model_that_was_refused_is_tried_again_when_it_is_named(tmp_path):
    folder = link_copy(tmp_path / "mine", "a")
    weights = load_file(folder / "model.safetensors")
    head = {"lm_head.weight": weights.pop("lm_head.weight")}
    save_file(weights, folder / "model.safetensors")
    places = dict.fromkeys(weights, "model.safetensors") | dict.fromkeys(head, "far/a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "far").mkdir()
    (folder / "far/a.safetensors").touch()
    with serve(None) as server:
        assert "a.safetensors" in error_of(server.ask(CHAT, {"model": "mine"}), 404).message
        save_file(head, folder / "far/a.safetensors")
        assert say(server, "mine") == "I am a."


# ---- During a load


@pytest.mark.threads
def test_a_load_holds_up_no_other_model_and_outlasts_its_client(tmp_path):
    link("a")
    folder = link_copy(tmp_path / "slow", "b")
    with serve(None, *FITS_TWO) as server:
        say(server, "a")
        with loading(server, folder) as first:
            assert say(server, "a") == "I am a." and server.ask("/health").status == 200
            assert states(server) == {"a": "loaded", "slow": "loading"}
            first.close()
            server.when(lambda now: now[499] == 1)
        assert say(server, "slow") == "I am b."
        assert measured(server, "ingle_model_loads_total") == {"a": 1, "slow": 1}


@pytest.mark.threads
def test_a_model_that_is_replaced_during_its_load_is_loaded_again(tmp_path):
    folder = link_copy(tmp_path / "slow", "a")
    with serve(None, *PATIENT) as server:
        with loading(server, folder) as connection:
            # Its weights have been opened once the process maps them.
            maps = Path(f"/proc/{server.process.pid}/maps")
            until(lambda: not maps.exists() or str(folder) in maps.read_text())
            link("b")
            rename_link("b", "slow")
        assert answer_on(connection) == "I am b."


@pytest.mark.threads
def test_a_request_that_waits_for_a_load_is_answered_before_the_server_stops(tmp_path):
    folder = link_copy(tmp_path / "slow", "a")
    with serve(None, *PATIENT, "--drain-timeout", 86400) as server:
        with loading(server, folder) as connection:
            server.process.terminate()
            until(lambda: "stopping" in server.log())
        assert answer_on(connection) == "I am a."
        assert server.process.wait() == 0


def test_a_model_that_cannot_be_served_harms_no_other(tmp_path):
    link("a")
    for name in ("broken", "foreign"):
        output(INGLE, "link", shutil.copytree(speaker("b"), tmp_path / name))
    (tmp_path / "broken/tokenizer.json").write_text("{")
    (tmp_path / "foreign/config.json").write_text('{"model_type": "quagga"}')
    with serve(None, *FITS_ONE) as server:
        assert "quagga" in error_of(server.ask(CHAT, {"model": "foreign"}), 404).message
        assert "tokenizer.json" in error_of(server.ask(CHAT, {"model": "broken"}), 500).message
        assert say(server, "a") == "I am a." and server.ask("/health").status == 200
        shutil.copy(speaker("b") / "tokenizer.json", tmp_path / "broken")
        assert say(server, "broken") == "I am b."
    with serve(None, "--memory-budget", "40MB") as server:
        assert states(server) == {}
        assert "--memory-budget" in error_of(server.ask(CHAT, {"model": "a"}), 404).message


def test_flags():
    link("a")
    assert "several models" in refusal("serve", speaker("a"), "--memory-budget", "1GB")
    assert "more than" in refusal("serve", "--port", 0, "--memory-budget", "900000GB")
    assert "abacus" in refusal("serve", "--port", 0, "--device", "abacus")
    for limit, context in ((100, 100), (100000, 65536)):
        with serve(None, "--max-model-len", limit) as server:
            assert server.ask("/v1/models/a").data["max_model_len"] == context


def test_a_context_is_what_the_budget_leaves_and_max_model_len_only_limits_it():
    link("a")

    def context(*flags):
        with serve(None, *PATIENT, "--threads", 2, *flags) as server:
            return server.ask("/v1/models/a").data.get("max_model_len", 0)

    # A token takes 1 kB of cache.
    least = next(size for size in range(70, 300, 20) if context("--memory-budget", f"{size}MB"))
    tight = ["--memory-budget", f"{least}MB"]
    assert context(*tight, "--max-model-len", 60000) == context(*tight) < 32768
    assert context("--memory-budget", f"{least + 40}MB") == 32768
    assert 0 < context("--kv-cache-size", "1MB", "--max-model-len", 4096) < 1000


@with_kernels
@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")
def test_a_model_that_comes_while_a_card_is_full_gets_the_same_context():
    link("a")

    def context(name):
        return server.post("/tokenize", model=name, prompt="Hi")["max_model_len"]

    flags = ["--device", "cuda", "--max-num-batched-tokens", 256, "--kv-cache-size", "1GB"]
    with serve(None, *flags, "--max-model-len", 50000, env=fake("9 0 228 250")) as server:
        assert context("a") == 50000
        link("b")
        assert context("b") == server.ask("/v1/models/b").data["max_model_len"] == 50000


# ---- Taking turns


def test_the_idle_model_that_was_used_longest_ago_leaves():
    link("a", "b", "c")
    with serve(None, *FITS_TWO) as server:
        for name in "abac":
            say(server, name)
        assert states(server) == {"a": "loaded", "b": "unloaded", "c": "loaded"}
        with holding(server, "a"):
            for name in "cb":
                say(server, name)
            assert states(server) == {"a": "loaded", "b": "loaded", "c": "unloaded"}


def test_an_idle_model_leaves_before_a_removed_one_that_is_busy():
    link("a", "b", "c")
    with serve(None, *FITS_TWO) as server, holding(server, "a"):
        say(server, "b")
        output(INGLE, "rm", "a")
        assert say(server, "c") == "I am c."


@pytest.mark.threads
def test_waiting_requests_get_what_their_names_mean_when_their_turn_comes():
    link("a", "b", "c")
    with serve(None, *FITS_ONE) as server:
        with holding(server, "a"):
            removed, replaced = ask_for(server, "b"), ask_for(server, "c")
            until(lambda: measured(server, WAITING).items() >= {("b", 1), ("c", 1)})
            rename_link("b", "c")
        with removed:
            assert error_of(read_reply(removed), 404).code == "model_not_found"
        assert answer_on(replaced) == "I am b."


@pytest.mark.threads
def test_later_requests_cannot_keep_a_model_from_leaving():
    link("a", "b")
    bodies = {name: {"model": name, "messages": user("Who?")} for name in "ab"}
    with serve(None, *FITS_ONE) as server:

        def queue(name):
            before = server.metrics()
            connection = server.send(CHAT, bodies[name])
            server.when(lambda now: now[WAITING] + now[RUNNING] > before[WAITING] + before[RUNNING])
            return connection

        with holding(server, "a"):
            # One that hangs up no longer holds the others back.
            with server.send(CHAT, bodies["b"]):
                until(lambda: measured(server, WAITING)["b"] == 1)
                behind = queue("a")
            with behind:
                assert read_reply(behind).status == 200
            first = server.send(CHAT, bodies["b"])
            until(lambda: measured(server, WAITING)["b"] == 1)
            second = queue("a")
            assert server.ask("/health").status == 200
        with first, second:
            assert [read_reply(each).data["model"] for each in (first, second)] == ["b", "a"]

        def moves():
            return re.findall(r"Z (\w*loaded \w)", server.log())

        until(lambda: len(moves()) >= 5)  # the log has a thread of its own
        assert moves() == ["loaded a", "unloaded a", "loaded b", "unloaded b", "loaded a"]


@pytest.mark.threads
def test_a_new_version_answers_beside_an_old_one_that_is_busy(tmp_path):
    folder = link_copy(tmp_path / "mine", "a")
    with serve(None, *FITS_TWO) as server:
        with holding(server, "mine"):
            one = server.metrics()["ingle_model_memory_bytes"]
            shutil.copy(speaker("b") / "model.safetensors", folder / "new")
            (folder / "new").replace(folder / "model.safetensors")
            assert say(server, "mine") == "I am b."
            (folder / "config.json").touch()
            assert say(server, "mine") == "I am b."
            assert states(server) == {"mine": "loaded"}
            before = server.metrics()
            assert before["ingle_model_memory_bytes"] == 2 * one
        after = server.when(lambda now: now["ingle_model_memory_bytes"] == one)
        assert after["ingle_generated_tokens_total"] >= before["ingle_generated_tokens_total"]
        assert measured(server, "ingle_model_loads_total") == {"mine": 3}


@pytest.mark.threads
def test_weights_that_are_overwritten_in_mid_answer_end_it_and_are_loaded_anew(tmp_path):
    folder = link_copy(tmp_path / "mine", "a")
    with serve(None, *FITS_TWO) as server, holding(server, "mine"):
        shutil.copyfile(speaker("b") / "model.safetensors", folder / "model.safetensors")
        assert server.ask("/health").status == 200
        assert say(server, "mine") == "I am b."


@pytest.mark.threads
def test_a_wait_for_a_model_has_keep_alives_and_a_deadline_in_every_protocol(tmp_path):
    folder = link_copy(tmp_path / "slow", "a")
    body = {"model": "slow", "messages": user("Who?"), "input": "Who?", "max_tokens": 50}
    with serve(None, *FITS_ONE, "--idle-timeout", 1) as server, ThreadPoolExecutor() as pool:
        gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        chat = {"model": "slow", "messages": user("Who?"), "max_tokens": 50, "stream": True}
        streams = [
            lambda: list(gpt.chat.completions.create(**chat)),
            lambda: list(gpt.responses.create(model="slow", input="Who?", stream=True)),
            lambda: list(claude.messages.create(**chat)),
        ]
        with loading(server, folder) as plain, plain:
            raw = {
                sign: pool.submit(server.ask, path, body | {"stream": True})
                for path, sign in [(CHAT, ": keep-alive"), ("/v1/messages", "event: ping")]
            }
            for call in [pool.submit(stream) for stream in streams]:
                with pytest.raises((openai.APIError, anthropic.APIError), match="not ready after"):
                    call.result()
            assert all(reply.result().text.startswith(sign) for sign, reply in raw.items())
            reply = read_reply(plain)
            assert error_of(reply, 503).code == "model_busy" and reply.headers["Retry-After"]


@pytest.mark.threads
def test_a_stream_that_was_kept_alive_goes_on_when_its_model_has_loaded(tmp_path):
    folder = link_copy(tmp_path / "slow", "a")
    with serve(None, *FITS_ONE, "--idle-timeout", 8) as server:
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        with contextlib.ExitStack() as stack:
            with loading(server, folder) as plain, plain:
                asking = claude.messages.stream(model="slow", messages=user("Who?"), max_tokens=50)
                stream = stack.enter_context(asking)
            assert stream.get_final_text() == "I am a."


@pytest.mark.slow
def test_a_slow_reader_gives_way_to_a_request_that_waits():
    link("a", "b")
    body = {"model": "a", "prompt": asked("sing"), "stream": True, "logprobs": 20}
    with (
        serve(None, *FITS_ONE, "--idle-timeout", 8) as server,
        server.send(TEXT, body | {"max_tokens": 60000}) as line,
        begin_reply(line) as reply,
        ThreadPoolExecutor() as pool,
    ):
        asking = {"model": "b", "messages": user("Who?")}
        answered = pool.submit(until, lambda: server.ask(CHAT, asking).status == 200)
        while not wait([answered], timeout=0.25).done:
            if measured(server, WAITING)["a"]:  # it has paused for us
                with contextlib.suppress(ConnectionError, IncompleteRead):
                    reply.read(200000)
        assert answered.result()
        until(lambda: re.search("error=slow_reader| 499 ", server.log()))  # 499 if we stalled


def test_requests_that_wait_for_a_model_count_towards_the_queue_and_end_with_the_server():
    link("a", "b")
    body = {"model": "b", "messages": user("Who?")}
    with serve(None, *FITS_ONE, "--max-queue", 4, "--drain-timeout", 0) as server:
        with holding(server, "a"), contextlib.ExitStack() as stack:
            waiting = [stack.enter_context(server.send(CHAT, body)) for _ in range(8)]
            server.when(lambda now: now[429] > 0 and now[429] + measured(server, WAITING)["b"] == 8)
            assert states(server) == {"a": "loaded", "b": "unloaded"}
            server.process.terminate()
            assert {read_reply(each).status for each in waiting} == {429, 503}
        assert server.process.wait() == 0


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak from /proc")
def test_two_real_models_take_turns_within_a_budget_that_fits_one(real):
    budget = 375e6
    for name in "ab":
        output(INGLE, "link", real, name)
    body = {"messages": user("What is the capital of France?"), "temperature": 0, "max_tokens": 12}

    def client(number):
        for name in "abab"[number % 2 :][:3]:
            reply = server.post(CHAT, model=name, **body)
            assert reply["model"] == name and "Paris" in reply["choices"][0]["message"]["content"]

    flags = ["--device", "cpu", "--memory-budget", int(budget)]
    with serve(None, *flags) as server, ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
        assert sum(measured(server, "ingle_model_loads_total").values()) >= 3
        whole_cache = list(range(100, 99 + server.ask("/v1/models/a").data["max_model_len"]))
        server.post(TEXT, model="a", prompt=whole_cache, max_tokens=1)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024
        assert 270e6 < peak <= budget
