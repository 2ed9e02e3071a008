"""Times a real model in headless Chromium, against one native thread or native WebGPU.

    make test-web    # once, for both builds and the tools
    ~/.cache/ingle-tests/venv/bin/python bench/browser.py [--model FOLDER] [--device webgpu]

Both continue the same text greedily, without speculation, and take turns. The figures are the
medians, and the share is the median of the pairs' ratios.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/web")]

TEXT = "The lighthouse keeper climbed the stairs, lit the lamp and looked out at the sea. " * 4


def rates(prompt: float, first_seconds: float, tokens: int, seconds: float) -> tuple[float, float]:
    return prompt / first_seconds, (tokens - 1) / seconds


def compare(engine: Any, folder: Path, device: str, bits: int, tokens: int, repeat: int) -> None:
    from library import library

    quantize = str(bits) if bits else None
    info = engine.load(folder, device=device, quantize=quantize, speculate=False)
    pairs = []
    with library(folder, device=device, threads=1, quantize_bits=bits, no_speculation=1) as api:
        for turn in range(repeat + 1):  # the first warms the browser's compiler up
            text = f"{turn}. {TEXT}"
            web = engine.generate(text, temperature=0, maxTokens=tokens, ignoreEos=True)
            reply = api.generate(text=text, temperature=0, max_tokens=tokens, ignore_eos=True)
            first, last = reply.of("token")[0].seconds, reply.of("token")[-1].seconds
            prompt = web["promptTokens"]
            ours = rates(prompt, web["firstTokenSeconds"], tokens, web["decodeSeconds"])
            pairs.append((ours, rates(prompt, first, tokens, last - first)))
        print(f"{info['format']}: {info['device']} against {api.info.device}")
    for index, stage in enumerate(["prefill", "decode"]):
        web_rates, native_rates = ([pair[side][index] for pair in pairs[1:]] for side in (0, 1))
        share = statistics.median(a / b for a, b in zip(web_rates, native_rates, strict=True))
        web_rate, native_rate = statistics.median(web_rates), statistics.median(native_rates)
        print(f"  {stage:8}{web_rate:7.1f} against {native_rate:6.1f} tokens/s: {share:.0%}")


def main() -> None:
    from playwright.sync_api import sync_playwright

    import chromium
    from browser_support import real_folder
    from static_site import Engine, host

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", type=Path, help="a float checkpoint, without symbolic links")
    parser.add_argument("--bits", type=int, nargs="+", default=[0, 8, 4], help="0 is for floats")
    parser.add_argument("--device", choices=["cpu", "webgpu"], default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeat", type=int, default=5)
    options = parser.parse_args()
    flags = chromium.REAL_GPU if options.device == "webgpu" else []
    folder = options.model or real_folder()
    with sync_playwright() as driver, chromium.launch(driver, *flags) as browser, host() as address:
        print(f"Chromium {browser.version}")
        engine = Engine(browser.new_page(), address)
        for bits in options.bits:
            compare(engine, folder, options.device, bits, options.tokens, options.repeat)


if __name__ == "__main__":
    main()
