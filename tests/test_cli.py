"""The program as scripts meet it: flags, pipes, exit codes, and every command but the chat."""

import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import threading
from dataclasses import replace

import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from checkpoints import edited, tiny
from mock_hub import MockHub
from puppets import END, asked, encode, puppet
from support import INGLE, ROOT, attempt, output, real_model
from terminal import Terminal

COMMANDS = ["run", "pull", "list", "inspect", "quantize", "eval", "tokenize", "bench", "batch"]
HOSTILE = "a\x1b[2J\r\x00\x07\x9b🦩"
REPLIES = {
    asked(): "Mon Tue Wed Thu Fri",
    asked("sing"): "la " * 20,
    asked("ponder"): "<think>\nHmm.\n</think>\n\nDone.",
    asked("ponder", thinking=False): "At once.",
    asked("escape"): HOSTILE,
    "Once": " upon a time\n",
}


@pytest.fixture(scope="module")
def model():
    return puppet(REPLIES, context=100_000)


@pytest.fixture(autouse=True)
def offline(monkeypatch, request):
    """A mistake in a test must not start a download of the default model."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def run(model):
    return lambda *words, **settings: attempt(INGLE, "run", "-m", model, *words, **settings)


@pytest.fixture
def messages(run, tmp_path):
    """What a run hands to the template, which is made to complain of it."""
    spy = tmp_path / "spy.jinja"
    spy.write_text("{{ raise_exception('<<' + (messages | tojson) + '>>') }}")

    def report(*words, **settings):
        done = run("--chat-template", spy, *words, **settings)
        return [m["content"] for m in json.loads(re.search("<<(.*)>>", done.stderr)[1])]

    return report


# ---- Flags ----


def test_version_and_help():
    version = re.search(r'INGLE_VERSION "(.*)"', (ROOT / "include/ingle.h").read_text())[1]
    assert output(INGLE, "--version") == f"ingle {version}\n"
    assert all(f"\n  {name} " in output(INGLE, "--help") for name in COMMANDS)
    bare = attempt(INGLE)
    assert (bare.returncode, bare.stdout) == (2, b"") and "Usage:" in bare.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_a_screen(command):
    text = output(INGLE, command, "--help")
    assert text == output(INGLE, "help", command) == output(INGLE, command, "-h")
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    "words, complaint",
    [
        ("rnu", "did you mean 'run'?"),
        ("ls", "did you mean 'list'?"),
        ("why", "use `ingle run`"),
        ("--model x run", "a command must come before --model"),
        ("run hi --temprature 1", "did you mean --temperature?"),
        ("run hi --temp=1", "did you mean --temperature?"),
        ("run hi --max_tokens 1", "did you mean --max-tokens?"),
        ("run hi -model x", "did you mean --model?"),
        ("run hi --zebra", "unknown flag --zebra\n"),
        ("run hi --seed", "--seed needs a value"),
        ("run hi --raw=yes", "--raw takes no value"),
        ("run hi --model=", "--model must not be empty"),
        ("run hi --temperature -1", "from 0 to 100, not '-1'"),
        ("run hi --temperature nan", "not 'nan'"),
        ("run hi --top-p=", "not ''"),
        ("run hi --top-p 0.5x", "not '0.5x'"),
        ("run hi --top-k 1.5", "whole number"),
        ("run hi --max-tokens 4294967297", "to 2147483647"),
        ("run hi --threads 0", "from 1 to"),
        ("run hi --seed -2", "whole number from 0"),
        ("run hi --seed 18446744073709551616", "to 18446744073709551615"),
        ("run hi --stop=", "1 to 1024 bytes"),
        ("run hi" + " --stop x" * 65, "64 times at most"),
        ("run hi --logit-bias word=1", "token id"),
        ("run hi --logit-bias 1=101", "from -100 to 100"),
        ("run hi --kv-cache-size 2parsecs", "such as 512MB"),
        ("run hi --kv-cache-size 1e30", "such as 512MB"),
        ("run", "the prompt is empty"),
        ("list more", "unexpected argument 'more'"),
        ("inspect a --model b", "name the model once"),
        ("bench -p 0 -n 0", "cannot both be 0"),
        ("bench --max-model-len 100", "window of 513 tokens"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_usage_is_named(words, complaint):
    done = attempt(INGLE, *words.split())
    assert (done.returncode, done.stdout) == (2, b"") and complaint in done.stderr


@pytest.mark.parametrize(
    "flag, value", [("--kv-cache-dtype", "int3"), ("--page-size", "24"), ("--logit-bias", "999=1")]
)
def test_a_value_that_the_library_refuses_is_a_mistake_in_usage(run, flag, value):
    done = run("hi", flag, value)
    assert done.returncode == 2 and value.split("=")[0] in done.stderr


def test_a_failure_exits_with_1_and_cannot_drive_the_terminal(run, tmp_path):
    (tmp_path / "rude.jinja").write_text("{{ raise_exception('\x1b[2J') }}")
    done = run("hi", "--chat-template", tmp_path / "rude.jinja")
    assert done.returncode == 1 and "[2J" in done.stderr and "\x1b" not in done.stderr
    assert "'^[[2J'" in attempt(INGLE, "\x1b[2J").stderr


@pytest.mark.parametrize("size", ["1.1MB", "1100k", "1.05MiB"])
def test_cache_size_takes_units(model, run, size):
    info = json.loads(output(INGLE, "inspect", model, "--json"))
    context = 1_100_000 // info["cache_bytes_per_token"] // 16 * 16
    done = run("x" * 5000, "--kv-cache-size", size, "--page-size", 16)
    assert done.returncode == 1 and f" {context} " in done.stderr


# ---- The prompt ----


def test_words_and_flags_mix(messages):
    assert messages("two", "--system=a=b", "words") == ["a=b", "two words"]
    assert messages("-s", "", "-5 + 3?") == ["", "-5 + 3?"]
    assert messages("--", "--raw", "-h", "--") == ["--raw -h --"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_piped_input_reads_the_same_however_it_was_saved(messages, encoding, newline):
    text = "\ufeff" * ("16" in encoding) + "é🦩\n\n  b\n".replace("\n", newline)
    assert messages("Sum up:", stdin=text.encode(encoding)) == ["Sum up:\n\né🦩\n\n  b"]


def test_piped_input_alone_is_the_prompt(run):
    assert run(stdin="ponder\n").stdout == b"Done.\n"


@pytest.mark.parametrize("data", [b"a\xffb\xe2\x82", b"\xff\xfea\x00\x00\xd8b\x00c"])
def test_invalid_text_is_replaced_with_a_notice(run, messages, data):
    assert messages(stdin=data) == ["a\ufffdb\ufffd"]
    assert "at 2 places" in run(stdin=data).stderr


@pytest.mark.parametrize(
    "data, cause", [(b"PK\x00", "NUL"), (b"a" * 16_000_001, "16.0 MB")], ids=len
)
def test_input_that_cannot_be_a_prompt_is_refused(run, data, cause):
    done = run("hi", stdin=data)
    assert (done.returncode, done.stdout) == (1, b"") and cause in done.stderr


def test_a_prompt_longer_than_the_context_is_refused_with_both_counts(run):
    done = run("x" * 100, "--raw", "--max-model-len", 64)
    assert done.returncode == 1 and "100" in done.stderr and "64" in done.stderr


# ---- The answer ----


def test_the_answer_is_alone_on_standard_output(run):
    done = run("ponder")
    assert (done.returncode, done.stdout) == (0, b"Done.\n")
    prompt = len(encode("<|im_start|>user\n" + asked("ponder")))
    assert "Hmm." in done.stderr and "\x1b" not in done.stderr
    assert re.search(rf"prompt {prompt} tokens.*/s.*/s.*peak memory [\d.]+ [MG]B", done.stderr)
    done = run("ponder", "--no-think", "--quiet")
    assert (done.stdout, done.stderr) == (b"At once.\n", "")


def test_control_characters_pass_into_a_pipe(run):
    assert run("escape").stdout.decode() == HOSTILE + "\n"


def test_raw_text_and_base_models_are_continued(run):
    assert run("Once", "--raw").stdout == b" upon a time\n"
    done = run("Once", "-m", puppet(REPLIES, template=None), "--system", "Be brief.")
    assert done.stdout == b" upon a time\n" and "--system has no effect" in done.stderr


def test_a_cut_answer_gets_a_notice(run):
    done = run("days", "--max-tokens", 5)
    assert done.stdout == b"Mon T\n" and "cut at --max-tokens 5" in done.stderr
    done = run("sing", "--max-model-len", 64, "--max-tokens", 1000)
    assert done.returncode == 0 and "window of 64 tokens is full" in done.stderr
    done = run("days", "--stop", "never", "--stop", "hu Fr")
    assert done.stdout == b"Mon Tue Wed T\n" and "cut" not in done.stderr


def test_sampling_flags_override_the_models_settings(model, run, tmp_path):
    hot = shutil.copytree(model, tmp_path / "hot")
    settings = {"do_sample": True, "temperature": 100.0, "top_k": 0, "eos_token_id": END}
    (hot / "generation_config.json").write_text(json.dumps(settings))

    def answer(*flags):
        return run("days", "-m", hot, "--max-tokens", 19, "--seed", 2**64 - 1, *flags).stdout

    clean = b"Mon Tue Wed Thu Fri\n"
    assert clean != answer() == answer() != answer("--seed", 1)
    for flags in [("--temperature", 0), ("--top-k", 1), ("--top-p", 0.001), ("--min-p", 1)]:
        assert answer(*flags) == clean, flags


@pytest.mark.parametrize(
    "settings, flags",
    [
        ({"do_sample": True}, ["--temperature", 0.6, "--top-p", 0.9]),
        ({"temperature": 1.0}, ["--temperature", 1]),
        ({"top_k": 0}, ["--temperature", 1]),
        ({"do_sample": False}, ["--temperature", 0]),
    ],
)
def test_only_a_model_with_no_sampling_settings_gets_moderate_ones(settings, flags, tmp_path):
    (edited(tiny(), tmp_path) / "generation_config.json").write_text(json.dumps(settings))

    def answer(*flags):
        return output(INGLE, "run", "hi", "-m", tmp_path, "-n", 24, "--seed", 1, *flags)

    assert answer() == answer(*flags) != answer("--temperature", 2)


def test_a_closed_pipe_ends_the_answer_quietly(model):
    done = attempt("sh", "-c", '("$0" run sing -m "$1"; echo $? >&2) | head -c 5', INGLE, model)
    assert (done.stdout, done.stderr) == (b"la la", "0\n")


@pytest.mark.parametrize("command", ['run sing -m "$1"', 'inspect "$1"', "--help"])
@pytest.mark.parametrize("spoil", ["ulimit -f 0; exec >out", "exec >&-"])
def test_output_that_cannot_be_written_is_a_failure(model, tmp_path, command, spoil):
    done = attempt("sh", "-c", f'cd "$2"; {spoil}; "$0" {command} <&-', INGLE, model, tmp_path)
    assert done.returncode == 1 and "cannot write to standard output" in done.stderr


@pytest.mark.slow
def test_penalties_and_bias_reach_a_real_model():
    def answer(*flags):
        command = [INGLE, "run", "one, two, one, two, one,", "--raw", "--model", real_model()]
        return output(*command, "--temperature", 0, "--max-tokens", 24, *flags)

    paris = Tokenizer.from_file(str(real_model() / "tokenizer.json")).encode(" Paris").ids[0]
    assert answer("--logit-bias", f"{paris}=100") == " Paris" * 24 + "\n"
    penalties = ["--repetition-penalty", "--presence-penalty", "--frequency-penalty"]
    assert answer() not in [answer(flag, 2) for flag in penalties]


@pytest.mark.slow
def test_a_real_model_answers_about_piped_text():
    command = [INGLE, "run", "Answer this question.", "--model", real_model(), "--quantize", 8]
    flags = ["--temperature", 0, "--max-tokens", 16]
    assert "Paris" in output(*command, *flags, stdin="What is the capital of France?\n")


# ---- tokenize and inspect ----


@pytest.mark.parametrize("text", ["", "\ufeffa\r\nb\x00é<|im_end|>\n", "many " * 2000], ids=len)
def test_tokenize_keeps_every_byte_and_needs_no_weights(model, tmp_path, text):
    folder = shutil.copytree(model, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    expected = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
    assert json.loads(output(INGLE, "tokenize", "--model", folder, stdin=text)) == expected


def test_inspect_gives_the_checkpoints_figures(model):
    tensors = load_file(model / "model.safetensors").values()
    info = json.loads(output(INGLE, "inspect", "--model", model, "--json"))
    assert (info["family"], info["layers"], info["vocab_size"]) == ("llama", 1, 320)
    assert info["parameters"] == sum(tensor.size for tensor in tensors)
    assert info["weight_bytes"] == pytest.approx(sum(tensor.nbytes for tensor in tensors), 0.01)
    assert info["needed_bytes"] >= info["weight_bytes"] + 100_000 * info["cache_bytes_per_token"]
    table = output(INGLE, "inspect", model)
    assert re.search(r"Family +llama\n", table) and "with thinking" in table
    assert re.search(r"Memory needed +[\d.]+ MB for 4096 tokens", table)


def test_inspect_knows_the_size_of_each_cache(model):
    def per_token(*flags):
        return json.loads(output(INGLE, "inspect", model, "--json", *flags))[
            "cache_bytes_per_token"
        ]

    assert 0.5 <= per_token("--kv-cache-dtype", "int8") / per_token() < 0.6


# ---- pull and list ----


@pytest.fixture
def hub(model, tmp_path, monkeypatch, offline):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    server = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "120")  # a reply that is held must not time out
    server.files = {file.name: file.read_bytes() for file in model.iterdir()}
    server.publish("maker/puppet", server.files)
    yield server
    server.close()


def stall(hub):
    """Holds up the weights half-way, until the event is set."""
    release = threading.Event()
    half = len(hub.files["model.safetensors"]) // 2 + 1
    hub.spoil("model.safetensors", lambda reply: replace(reply, cut_at=half, hold=release))
    return release


def test_pull_then_list_then_run(hub):
    assert output(INGLE, "list") == "" and json.loads(output(INGLE, "list", "--json")) == []
    default = re.search(r'DEFAULT_MODEL "(.*)"', (ROOT / "include/ingle.h").read_text())[1]
    hub.publish(default, hub.files)
    done = attempt(INGLE, "pull")
    assert "Downloaded model.safetensors" in done.stderr and "\r" not in done.stderr
    [row] = json.loads(output(INGLE, "list", "--json"))
    assert (row["id"], row["folder"] + "\n") == (default, done.stdout.decode())
    assert re.search(rf"\n{default} +llama +generate +[\d.]+ MB +ready\n", output(INGLE, "list"))
    assert output(INGLE, "run", "ponder", env={"HF_HUB_OFFLINE": "1"}) == "Done.\n"
    done = attempt(INGLE, "pull", "maker/absent")
    assert (done.returncode, done.stdout) == (1, b"") and "maker/absent" in done.stderr


def test_ctrl_c_ends_a_download_that_then_resumes(hub):
    release = stall(hub)
    with Terminal("run", "ponder", "--model", "maker/puppet") as terminal:
        assert "model.safetensors" in terminal.expect(" 50% ########--------")
        terminal.type("\x03")
        assert terminal.finish()[0] == 130
    release.set()
    assert "incomplete" in output(INGLE, "list")
    assert output(INGLE, "run", "ponder", "--model", "maker/puppet") == "Done.\n"
    assert "range" in hub.downloads("model.safetensors")[-1].headers


def test_a_log_is_told_when_a_download_starts(hub):
    release = stall(hub)
    with subprocess.Popen([INGLE, "pull", "maker/puppet"], stderr=subprocess.PIPE) as process:
        assert any(line.startswith(b"Downloading model.safetensors: ") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    release.set()


# ---- bench ----


def bench(model, *flags):
    return json.loads(output(INGLE, "bench", "--model", model, "--json", *flags))


@pytest.mark.parametrize("depth, batch", [(0, 1), (0, 5), (64, 1), (70, 3)])
def test_bench_times_exactly_the_work_that_was_asked_for(model, depth, batch):
    flags = ["--depth", depth, "--batch", batch, "--page-size", 16]
    report = bench(model, "--prompt-tokens", 40, "--decode-tokens", 7, *flags)
    rows = report["repetitions"]
    assert len(rows) == 3 and (report["depth"], report["batch"]) == (depth, batch)
    for phase, tokens in [("prefill", 40 + depth % 16), ("decode", 7)]:
        assert [row[f"{phase}_tokens"] for row in rows] == [tokens * batch] * 3
        rates = [tokens * batch / row[f"{phase}_seconds"] for row in rows]
        assert report[f"{phase}_tps"] == pytest.approx(statistics.median(rates), 1e-4)
    assert report["peak_rss_bytes"] > report["weight_bytes"] > 0


def test_bench_profiles_each_kind_of_op(model):
    info = json.loads(output(INGLE, "inspect", model, "--json"))
    report = bench(model, "-p", 20, "-n", 3, "-d", 32, "-r", 2, "--profile")
    # The positions that each timed token sees, its own among them.
    for phase, seen in [("prefill", range(33, 53)), ("decode", range(34, 37))]:
        kinds = {row["kind"]: row for row in report[f"{phase}_profile"]}
        width = info["layers"] * info["heads"] * info["head_size"]
        assert kinds["ATTEND"]["operations"] == 2 * 4 * width * sum(seen)
        steps = 2 * (1 if phase == "prefill" else 3)
        head = 2 * info["vocab_size"] * info["hidden_size"]
        assert kinds["MATMUL_HEAD"]["operations"] == steps * head
        elapsed = sum(row[f"{phase}_seconds"] for row in report["repetitions"])
        assert 0 < sum(row["seconds"] for row in kinds.values()) <= elapsed
    read = 2 * sum(seen) * report["cache_bytes_per_token"]
    assert kinds["ATTEND"]["bytes"] == pytest.approx(read, abs=1)
    assert re.search(
        r"\nATTEND +[\d.]+ +[\d.]+%", output(INGLE, "bench", model, "--profile", "-n", 0, "-p", 8)
    )


def test_bench_skips_a_phase(model):
    assert bench(model, "-p", 0, "-n", 1, "-r", 1)["prefill_tps"] == 0
    table = output(INGLE, "bench", model, "-p", 1, "-n", 0)
    assert re.search(r"Prefill +[\d.]+ tokens/s", table) and "Decode" not in table


@pytest.mark.parametrize(
    "flags, complaint",
    [("--max-num-seqs 1", "never decoded together"), ("-d 256 --kv-cache-size 400k", "of depth")],
)
def test_bench_refuses_to_time_something_else(model, flags, complaint):
    done = attempt(INGLE, "bench", model, "-p", 8, "-n", 8, "-b", 2, *flags.split())
    assert (done.returncode, done.stdout) == (1, b"") and complaint in done.stderr


@pytest.mark.parametrize(
    "flag, value, code",
    [("--device", "gpu", 2), ("--quantize", 7, 2), ("--chat-template", "x.j", 1)],
)
def test_a_mistaken_flag_is_refused_before_the_model_is_sought(flag, value, code):
    done = attempt(INGLE, "run", "Hi", "-m", "no/such", flag, value, env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == code and str(value) in done.stderr and "no/such" not in done.stderr
