"""The Python package, over the build's shared library."""

import ctypes
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest

from checkpoints import tiny, transformers_logits
from forward import log_softmax
from puppets import CHATML, asked, encode, puppet
from serving import until
from support import BUILD, ROOT, attempt, output

pytestmark = pytest.mark.slow  # Python cannot load a library that was built with a sanitizer
ENV = {"INGLE_LIBRARY_FOLDER": str(BUILD), "PYTHONPATH": str(ROOT / "python")}
CALL = '<tool_call>{"name": "sky", "arguments": {"at": "Zürich"}}</tool_call>'
TEMPLATE = CHATML.replace(
    "message.content + '<|im_end|>\\n' }}",
    "message.content }}{% for call in message.tool_calls %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}{{ '<|im_end|>\\n' }}",
)
REPLIES = {
    asked("Ping"): "<think>Easy.</think>Pöng.",
    asked("Weather?"): CALL,
    asked("21"): "Warm.",
    asked("Sing"): "la " * 20,
    "One, two,": " three.",
}
SKY = {"type": "object", "properties": {"at": {"enum": ["Zürich"]}}, "required": ["at"]}
SKY["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": SKY}}]


def model():
    return puppet(REPLIES, TEMPLATE)


@pytest.fixture(scope="module")
def ingle():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INGLE_LIBRARY_FOLDER", str(BUILD))
        import ingle
    return ingle


@pytest.fixture(scope="module")
def llm(ingle):
    with ingle.LLM(model(), threads=1) as loaded:
        yield loaded


def test_structs_and_constants_are_the_header_s(ingle, tmp_path):
    capi = ingle._capi
    claims = [f'!strcmp(INGLE_DEFAULT_MODEL, "{capi.DEFAULT_MODEL}")']
    for name, kind in capi.STRUCTS.items():
        claims.append(f"sizeof(ingle_{name}) == {ctypes.sizeof(kind)}")
        for field, _ in kind._fields_:
            place = getattr(kind, field)
            claims.append(f"offsetof(ingle_{name}, {field}) == {place.offset}")
            claims.append(f"sizeof ((ingle_{name} *)0)->{field} == {place.size}")
    for name in [
        "PROMPT_TOKEN",
        "TOKEN",
        "TEXT",
        "REASONING",
        "FINISH",
        "CALL",
        "CALL_ARGUMENTS",
        "CALL_END",
    ]:
        claims.append(f"INGLE_EVENT_{name} == {getattr(capi, name)}")
    checks = "".join(f"if (!({claim})) puts(NAME({claim}));\n" for claim in claims)
    source = "#include <ingle.h>\n#include <stdio.h>\n#include <string.h>\n#define NAME(x) #x\n"
    flags = ["-I", ROOT / "include", "-o", tmp_path / "check", "-x", "c", "-"]
    output("cc", *flags, stdin=f"{source}int main(void) {{{checks}}}")
    assert output(tmp_path / "check") == ""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == ingle.__version__
    assert f"project(ingle VERSION {ingle.__version__} " in (ROOT / "CMakeLists.txt").read_text()


def test_one_prompt_or_a_list(ingle, llm):
    one = llm.generate("One, two,")
    assert (one.text, one.finish_reason, one.usage.prompt_tokens) == (" three.", "stop", 9)
    assert llm.generate(np.array(encode("One, two,"))).tokens == one.tokens
    params = [ingle.SamplingParams(max_tokens=n) for n in range(1, 5)] * 50
    many = llm.generate(["One, two,", encode("One, two,")] * 100, params)
    assert [str(answer) for answer in many] == [" ", " t", " th", " thr"] * 50
    assert {answer.finish_reason for answer in many} == {"length"}
    assert llm.generate("One, two,", ingle.SamplingParams(stop="ee")).text == " thr"
    assert llm.generate([]) == []
    ids = encode("One, two,")
    for batch in [[np.array(ids)] * 2, np.array([ids] * 2), ("One, two," for _ in range(2))]:
        assert [answer.text for answer in llm.generate(batch)] == [" three."] * 2
    assert llm.generate(list(np.array(ids))).text == " three."
    assert llm.generate(ids, ingle.SamplingParams(logprobs=False)).logprobs == []


def test_log_probabilities_are_those_of_transformers(ingle):
    ids = list(range(3, 20))
    params = ingle.SamplingParams(temperature=0, max_tokens=1, logprobs=3, prompt_logprobs=True)
    answer = ingle.LLM(tiny(), device="reference").generate(ids, params)
    expected = log_softmax(transformers_logits(tiny(), ids))
    scores = [entry.logprob for entry in answer.prompt_logprobs]
    assert scores == pytest.approx(expected[range(16), ids[1:]], abs=1e-3)
    assert list(answer.logprobs[0].top) == list(np.argsort(-expected[-1])[:3])


def test_the_fallback_and_a_seed_of_minus_one(ingle):
    llm = ingle.LLM(tiny())

    def drawn(**more):
        return llm.generate("a", ingle.SamplingParams(max_tokens=30, min_tokens=30, **more)).tokens

    assert drawn(seed=1) == drawn(seed=1, temperature=0.6, top_p=0.9)
    for seed in (-1, 2**32 - 1):
        assert drawn(seed=seed, temperature=9) != drawn(seed=seed, temperature=9)


def test_vllms_settings(ingle):
    llm = ingle.LLM(model())

    def go_on(text="One, two,", **more):
        return llm.generate(text, ingle.SamplingParams(**more))

    assert go_on(max_tokens=-1).text == " three."
    assert go_on(stop_token_ids=[ord("e")]).text == " thr"
    assert len(go_on(min_tokens=12).tokens) == 13
    assert "thr" not in go_on(bad_words=["thr"], max_tokens=9).text
    assert go_on(allowed_token_ids=[ord("a")], max_tokens=3).text == "aaa"
    ab = {"allowed_token_ids": list(b"ab"), "no_repeat_ngram_size": 1, "max_tokens": 2}
    assert sorted(go_on(**ab).text) == ["a", "b"]
    assert go_on(regex=" t[a-z]{2}").text == " thr"
    assert go_on(choice=["(ü.*", "(ü.*"]).text == "(ü.*"
    hits = [go_on("x" * 40, cache_salt=salt).usage.cached_tokens for salt in ("a", "b", None, "a")]
    assert hits == [0, 0, 0, 32]


def test_seeds_and_biases(ingle):
    llm = ingle.LLM(tiny(), threads=1)
    params = [ingle.SamplingParams(seed=s, max_tokens=9, ignore_eos=True) for s in (1, 2, 1)]
    first, other, again = (answer.tokens for answer in llm.generate([[5]] * 3, params))
    assert first == again != other
    biased = ingle.SamplingParams(logit_bias={65: 100}, max_tokens=3)
    assert llm.generate([5], biased).tokens == [65] * 3


def test_chat_whole_batched_and_streamed(llm):
    whole = llm.chat([{"role": "user", "content": "Ping"}])
    assert (whole.reasoning, whole.text) == ("Easy.", "Pöng.")
    assert [a.text for a in llm.chat(["21", [{"role": "user", "content": "Ping"}]])] == [
        "Warm.",
        "Pöng.",
    ]
    stream = llm.chat("Ping", stream=True)
    chunks = list(stream)
    assert (
        len(chunks) > 2 and "".join(chunk.text for chunk in chunks) == stream.output.text == "Pöng."
    )
    assert "".join(chunk.reasoning for chunk in chunks) == "Easy."


def test_a_round_of_tools(ingle, llm):
    messages = [{"role": "user", "content": "Weather?"}]
    answer = llm.chat(messages, tools=TOOLS)
    (call,) = answer.tool_calls
    assert (call.name, call.arguments, answer.finish_reason) == (
        "sky",
        {"at": "Zürich"},
        "tool_calls",
    )
    messages += [answer.message(), {"role": "tool", "tool_call_id": call.id, "content": "21"}]
    assert llm.chat(messages, tools=TOOLS).text == "Warm."
    assert llm.chat("Weather?", tools=TOOLS, tool_choice="none").tool_calls == []
    seeded = ingle.SamplingParams(seed=1)
    (chunk,) = (
        c
        for c in llm.chat("21", seeded, tools=TOOLS, tool_choice="sky", thinking=False, stream=True)
        if c.tool_call
    )
    assert chunk.tool_call.arguments == {"at": "Zürich"}
    named = {"type": "function", "function": {"name": "sky"}}
    assert llm.chat("21", seeded, tools=TOOLS, tool_choice=named, thinking=False).tool_calls
    assert llm.chat("21", tool_choice=None).text == "Warm."


@pytest.mark.parametrize("parallel, most", [(None, -1), (True, -1), (False, 1)])
def test_calls_are_parallel_unless_forbidden(ingle, parallel, most):
    options = ingle._capi.RequestOptions()
    chat = {"tools": TOOLS, "tool_choice": None, "parallel_tool_calls": parallel}
    ingle._llm.allow_calls(chat, options)
    assert (options.max_calls, options.must_call, options.called_tool) == (most, False, None)


def test_structured_output(ingle, llm):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        sunny: bool

    answer = llm.chat("21", ingle.SamplingParams(seed=1), json_schema=Verdict, thinking=False)
    Verdict.model_validate(answer.json(), strict=True)
    assert llm.generate("One, two,", json_schema={"enum": [[7]]}).json() == [7]
    with pytest.raises(ingle.Error, match="cut short"):
        llm.generate("One", ingle.SamplingParams(max_tokens=1), json_schema={"enum": [12]}).json()


def test_embeddings_are_those_of_the_server_that_it_starts(ingle):
    import openai

    llm = ingle.LLM(tiny(), quantize=8, quantize_rules={"lm_head": "none"}, max_model_len=99)
    vectors = llm.embed(["one", "two"])
    with llm.serve(port=0, block=False, api_key="secret") as server:
        client = openai.OpenAI(base_url=server.url, api_key="secret")
        [listed] = client.models.list()
        served = client.embeddings.create(model=listed.id, input=["one", "two"]).data
        assert listed.max_model_len == 99
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    assert vectors == [item.embedding for item in served]
    assert llm.embed("two") == vectors[1]
    with pytest.raises(ingle.Error, match="--prot"):
        llm.serve(prot=0)


def test_tokens(llm):
    text = "é\0<|im_end|>"
    assert llm.tokenize(text) == encode(text)
    assert llm.tokenize(text, plain=True) == list(text.encode())
    assert llm.detokenize(encode(text)) == text
    assert llm.detokenize(encode(text), skip_special=True) == "é\0"


def test_quantization_at_load(ingle):
    sizes = [
        ingle.LLM(tiny(), **settings).info["weight_bytes"]
        for settings in [{"quantize": 4}, {"quantize": 4, "quantize_rules": {"mlp": 8}}, {}]
    ]
    assert sizes[0] < sizes[1] < sizes[2]
    with pytest.warns(UserWarning, match="nothing_like_it"):
        ingle.LLM(tiny(), quantize=4, quantize_rules=["nothing_like_it=8"])


@pytest.mark.parametrize(
    "mistake, kind, cause",
    [
        ("ingle.LLM('./no/such/folder')", "NotFoundError", "no/such/folder"),
        ("ingle.LLM(model(), thread=2)", "TypeError", "no option 'thread'"),
        ("ingle.LLM(model(), threads=2**32 + 1)", "ArgumentError", "threads must be from"),
        ("ingle.LLM(model(), device='cpu\\0x')", "ArgumentError", "NUL"),
        ("ingle.LLM(model(), memory_utilization=1e-9)", "OutOfMemoryError", "needs"),
        ("llm.generate(['a', 'a' * 5000])", "ContextError", "4096"),
        ("llm.generate([2**32 + 1])", "ArgumentError", "token"),
        ("llm.generate('\\ud800')", "ArgumentError", "surrogate"),
        ("llm.generate(b'a')", "TypeError", "bytes"),
        ("llm.generate(['a', b'a'])", "TypeError", "bytes"),
        ("llm.generate({'a', 'b'})", "TypeError", "set"),
        ("llm.generate('a', ingle.SamplingParams(logit_bias={1: '1'}))", "TypeError", "a bias"),
        ("llm.chat('a', ingle.SamplingParams(thinking_budget=0))", "ArgumentError", "from 1"),
        ("llm.chat('a', thinking='no')", "TypeError", "thinking"),
        ("llm.generate('a', ingle.SamplingParams(top_p=7))", "ArgumentError", "top_p"),
        ("llm.generate('a', ingle.SamplingParams(max_tokens=-2))", "ArgumentError", "max_tokens"),
        ("llm.generate(['a'], [ingle.SamplingParams()] * 2)", "ArgumentError", "1 prompts"),
        ("llm.generate(['a', 'b'], stream=True)", "ArgumentError", "one prompt"),
        ("llm.chat([{'role': 'user', 'content': {1}}])", "ArgumentError", "set"),
        ("llm.chat('a', tool_choice='required')", "ArgumentError", "no tools"),
        ("llm.chat('a', tools=TOOLS, tool_choice='sea')", "ArgumentError", "no tool has that name"),
        ("llm.chat('a', temperature=0)", "TypeError", "SamplingParams"),
    ],
)
def test_mistakes_are_exceptions(ingle, llm, mistake, kind, cause):
    with pytest.raises(getattr(ingle, kind, TypeError), match=re.escape(cause)):
        eval(mistake)
    assert llm.chat("21").text == "Warm."


def test_threads_share_a_model(llm):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(llm.chat, ["Ping", "21"] * 8))
    assert [answer.text for answer in answers] == ["Pöng.", "Warm."] * 8


def test_the_gil_is_free_while_the_library_waits(ingle, tmp_path):
    """Reading the template blocks until another Python thread has written it."""
    os.mkfifo(tmp_path / "template")
    threading.Thread(target=(tmp_path / "template").write_text, args=[CHATML], daemon=True).start()
    assert ingle.LLM(model(), chat_template=tmp_path / "template").chat("21").text == "Warm."


def test_a_stream_outlives_its_model_s_closing_and_then_all_is_freed(ingle):
    gc.collect()
    gc.disable()
    try:
        threads = len(os.listdir("/proc/self/task"))
        with ingle.LLM(model(), threads=3) as llm:
            stream = llm.chat("Sing", stream=True)
        assert next(stream).text.startswith("l")
        with pytest.raises(ingle.Error, match="closed"):
            llm.chat("21")
        del stream
        until(lambda: len(os.listdir("/proc/self/task")) <= threads)
    finally:
        gc.enable()


def test_so_does_a_batch_that_has_begun(ingle):
    llm = ingle.LLM(model(), threads=1)

    def prompts():
        yield "One, two,"
        llm.close()

    assert [answer.text for answer in llm.generate(prompts())] == [" three."]


def test_a_progress_callback_that_holds_the_model_does_not_keep_it(ingle):
    class Owner:
        def __init__(self):
            self.llm = ingle.LLM(model(), threads=1, on_progress=self.follow)

        def follow(self, *_):
            pass

    owner = weakref.ref(Owner())
    until(lambda: gc.collect() >= 0 and owner() is None)


def test_ctrl_c_loses_no_request_and_spares_a_server_in_the_background():
    script = f"""
import ctypes, functools, ingle, os, signal, time, urllib.request
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background has none
llm = ingle.LLM("{model()}", threads=1, page_size=0)
lib, freed = ingle._capi.lib, []
submit, free = lib.ingle_submit, lib.ingle_request_free
lib.ingle_request_free = lambda handle: freed.append(free(handle))
options = ingle._llm.request_options(llm._model, ingle.SamplingParams())
prompt = ingle._capi.Prompt(ingle._values.tokens([5]), 1)
send = ctypes.CDLL(None)["raise"]
send.restype = None
class Interrupting:  # the last argument: no Python runs between its conversion and the call's end
    from_param = staticmethod(functools.partial(send, int(signal.SIGINT)))
submit.argtypes = [*submit.argtypes[:3], Interrupting]
try:
    ingle.Stream(llm._model, prompt, options)
except KeyboardInterrupt:
    print(len(freed))
with llm.serve(port=0, block=False, quantize=8, quantize_rules={{"mlp": "none"}}) as server:
    try:
        os.killpg(0, signal.SIGINT)
        time.sleep(30)
    except KeyboardInterrupt:
        time.sleep(0.3)
    print(urllib.request.urlopen(server.url + "/models").status)
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | ENV, process_group=0, timeout=300
    )
    assert done.stdout.split() == ["1", "200"], done.stderr


def test_ctrl_c_stops_an_answer_and_a_fork_is_refused():
    script = f"""
import ingle, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background has none
signal.alarm(300)
llm = ingle.LLM("{model()}", max_num_seqs=1)
lib, read = ingle._capi.lib, ingle._capi.lib.ingle_request_next
def announce(*arguments):
    lib.ingle_request_next = read
    os.write(1, b"started\\n")
    return read(*arguments)
lib.ingle_request_next = announce
try:
    llm.chat(["Sing"] * 1000)
except KeyboardInterrupt:
    print(llm.chat("21"), flush=True)
if not os.fork():
    try:
        llm.chat("21")
    except ingle.Error as error:
        print(error)
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | ENV
    ) as child:
        assert child.stdout.readline() == "started\n"
        child.send_signal(signal.SIGINT)
        answer, refusal = child.communicate(timeout=300)[0].splitlines()
    assert answer == "Warm." and "fork" in refusal


def test_the_command_is_the_program():
    done = attempt(sys.executable, "-m", "ingle", "run", "21", "-m", model(), env=ENV)
    assert done.stdout.strip() == b"Warm."
