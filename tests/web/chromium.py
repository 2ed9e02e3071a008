"""The system's Chromium, headless, driven by Playwright. It can reach loopback and nothing else."""

import contextlib
import os
import shutil

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
# Each window would otherwise start renderers for an address bar that nobody sees. This list takes
# the place of Playwright's, so its second half repeats what matters of that.
UNUSED = """WebUIOmniboxPopup WebUIOmniboxAimPopup WebUIOmniboxFullPopup InitialWebUI
    WebUIReloadButton PreloadTopChromeWebUI SpareRendererForSitePerProcess
    AvoidUnnecessaryBeforeUnloadCheckSync DestroyProfileOnBrowserClose PaintHolding MediaRouter
    OptimizationHints NetworkTimeServiceQuerying PreconnectToSearch AimEnabled LensOverlay"""
LEAN = ["--disable-gpu-compositing", f"--disable-features={','.join(UNUSED.split())}"]
# On Linux, headless Chromium otherwise offers SwiftShader alone.
REAL_GPU = [
    "--enable-unsafe-webgpu",
    "--enable-features=Vulkan",
    "--use-angle=vulkan",
    "--disable-vulkan-surface",
    "--ignore-gpu-blocklist",
]
PLACES = ["chromium", "chromium-browser", "/Applications/Chromium.app/Contents/MacOS/Chromium"]
PATIENCE_MS = 60_000  # for what must happen in the end
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}


def executable():
    names = [os.environ["INGLE_CHROMIUM"]] if os.environ.get("INGLE_CHROMIUM") else PLACES
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "there is no Chromium: run `scripts/setup browser`, or set INGLE_CHROMIUM"
    return path


@contextlib.contextmanager
def launch(playwright, *flags):
    browser = playwright.chromium.launch(executable_path=executable(), args=[*QUIET, *flags])
    try:
        yield browser
    finally:
        browser.close()


@contextlib.contextmanager
def profile(browser, **settings):
    """A user with empty storage, whose `new_page()` opens a tab. The settings are Playwright's.

    It fails if a page throws, or tries something that its Content-Security-Policy forbids.
    """
    context = browser.new_context(**DESKTOP | {"reduced_motion": "reduce"} | settings)
    context.set_default_timeout(PATIENCE_MS)
    faults = []

    def on_console(line):
        if line.type == "error" and "Content Security Policy" in line.text:
            faults.append(line.text)

    context.on("console", on_console)
    context.on("weberror", lambda fault: faults.append(fault.error.stack or fault.error.message))
    try:
        yield context
    finally:
        context.close()
    assert not faults, faults
