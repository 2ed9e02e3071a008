"""The chat page, as a user works it."""

import json
from pathlib import Path

from playwright.sync_api import expect


class Chat:
    def __init__(self, page, address=None):
        self.page = page
        self.input = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".question .bubble")
        self.answers = page.locator(".answer .text")
        self.last = page.locator(".answer").last
        self.titles = page.locator("nav a")
        self.banner = page.locator(".banner")
        self.toast = page.locator(".toast").last
        if address:
            page.goto(address)
            self.input.wait_for()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def send(self, text):
        self.input.fill(text)
        self.button("Send").click()

    def settle(self):
        """Waits until the answer has ended and is saved."""
        expect(self.last).to_have_attribute("aria-busy", "false")

    def say(self, text):
        self.send(text)
        self.settle()
        return self.answers.last.inner_text()

    def set(self, **fields):
        self.button("Settings").click()
        for label, value in fields.items():
            self.page.get_by_label(label.replace("_", " ")).fill(str(value))
        self.button("Done").click()

    def export(self):
        with self.page.expect_download() as download:
            self.button("Export conversations").click()
        return json.loads(Path(download.value.path()).read_text())

    def load(self, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        file = {"name": "chats.json", "mimeType": "application/json", "buffer": data}
        self.page.set_input_files("input[type=file]", file)
