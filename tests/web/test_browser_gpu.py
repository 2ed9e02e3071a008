"""The WebAssembly build on WebGPU, with SwiftShader as the adapter."""

import pytest

import chromium
import ggufs
from browser_support import GREEDY, QUESTION, native_answer, real_folder
from checkpoints import mlx_copy, tiny
from families import MODELS
from static_site import WEBGPU, Engine, Refused

# These go before the worker's own script, and make SwiftShader into another GPU.
HARDWARE = """
Object.defineProperty(GPUAdapter.prototype, "info", {
  value: { description: "Card", subgroupMinSize: 4 },
});
"""
WRONG = """
const compile = GPUDevice.prototype.createShaderModule;
GPUDevice.prototype.createShaderModule = function () {
  return compile.call(this, { code: "@compute @workgroup_size(1) fn main() {}" });
};
"""
BAD_COMPILER = """
const compile = GPUDevice.prototype.createShaderModule;
GPUDevice.prototype.createShaderModule = function () {
  return compile.call(this, { code: "const a = misspelt;" });
};
"""
LOST_LATER = """
const submit = GPUQueue.prototype.submit, request = GPUAdapter.prototype.requestDevice;
let device, isDoomed;
GPUAdapter.prototype.requestDevice = async function (wanted) {
  return (device = await request.call(this, wanted));
};
addEventListener("message", ({ data }) => (isDoomed ||= data.call === "generate"));
GPUQueue.prototype.submit = function (work) {
  if (isDoomed) device.destroy();
  submit.call(this, work);
};
"""


@pytest.fixture(scope="module")
def gpu_browser(playwright):
    with chromium.launch(playwright, WEBGPU) as running:
        yield running


@pytest.fixture
def open_engine(gpu_browser, address):
    with chromium.profile(gpu_browser) as context:

        def open_with(prelude=""):
            def serve(route):
                reply = route.fetch()
                route.fulfill(response=reply, body=prelude + reply.text())

            context.route("**/worker.js", serve)
            return Engine(context.new_page(), address)

        yield open_with


@pytest.mark.parametrize("bits, device", [(0, "webgpu"), (4, "webgpu:baseline")])
def test_a_tiny_model_gives_the_native_tokens(open_engine, bits, device):
    """The prompt is short, as SwiftShader is very slow to compile the kernels for long ones."""
    engine, folder = open_engine(), mlx_copy(tiny(), bits) if bits else tiny()
    assert engine.load(folder, device=device, speculate=False)["device"].startswith("webgpu (")
    expected = native_answer(folder, "é?", device="reference")
    assert engine.chat("é?", **GREEDY)["tokens"] == expected.tokens


def test_chromium_accepts_the_kernels_of_six_families(open_engine):
    """A load has the source of each checked, for steps of every size, and runs none."""
    engine = open_engine()
    for name in ["qwen3", "gpt_oss", "qwen3_next", "gemma4", "glm4_moe_lite", "llama4"]:
        for quantize in [None, "4"]:
            info = engine.load(tiny(**MODELS[name]), device="webgpu", quantize=quantize)
            assert info["device"].startswith("webgpu (")


def test_chromium_accepts_the_kernels_of_ggml_s_types(open_engine):
    types = (*ggufs.K_TYPES, "Q4_0", "Q5_0", "Q8_0", "IQ4_NL")
    path = ggufs.mixed(tiny(**ggufs.wide("llama")), types)
    assert open_engine().load(path.parent, device="webgpu")["device"].startswith("webgpu (")


def test_weights_do_not_pile_up_in_the_module(open_engine):
    info = open_engine().load(real_folder(), device="webgpu", context=256)
    assert info["moduleBytes"] < info["weightBytes"] / 3


def test_auto_takes_no_software_adapter(open_engine):
    info = open_engine().load(tiny())
    assert (info["device"], info["deviceNote"]) == ("cpu (simd128, 1 thread)", "")


@pytest.mark.parametrize(
    "fault, reason", [(WRONG, "in place of"), (BAD_COMPILER, "misspelt")], ids=["wrong", "compiler"]
)
def test_a_faulty_gpu_gives_way_to_the_cpu(open_engine, fault, reason):
    engine = open_engine(HARDWARE + fault)
    info = engine.load(tiny())
    assert info["device"].startswith("cpu") and reason in info["deviceNote"]
    assert engine.run("() => progress")[0] == {"stage": "test", "done": 0, "total": 21}
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == native_answer(tiny()).tokens
    with pytest.raises(Refused, match="device: .*failed its self-test"):
        engine.load(tiny(), device="webgpu")


def test_a_lost_device_is_an_error(open_engine):
    engine = open_engine(WRONG + LOST_LATER)
    engine.load(tiny(), device="webgpu")
    for _ in range(2):
        with pytest.raises(Refused, match="device: .*must be loaded again"):
            engine.generate("a")


def test_naming_webgpu_where_there_is_none(engine):
    with pytest.raises(Refused, match="not_found: .*offers no WebGPU adapter"):
        engine.load(tiny(), device="webgpu")
