"""The chat page, as a user works it."""

import json
from pathlib import Path

from playwright.sync_api import expect

# What the page would do after more than a second, such as take a toast away, it never does.
NO_LONG_TIMERS = """{
    const set = setTimeout;
    window.setTimeout = (work, ms) => (ms > 1000 ? 0 : set(work, ms));
}"""
# Runs `work` on the page's table, and resolves to the result of the request that it returns.
ON_TABLE = """(argument) => new Promise((resolve) => {
    indexedDB.open("ingle").onsuccess = ({ target }) => {
        const transaction = target.result.transaction("conversations", "readwrite");
        const table = transaction.objectStore("conversations"), request = %s;
        transaction.oncomplete = () => resolve(request.result);
    };
})"""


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
        self.tray = page.locator(".box .attachments li")
        if address:
            page.add_init_script(NO_LONG_TIMERS)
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

    def attach(self, files):
        """From names to bytes."""
        given = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
        self.page.set_input_files(".attach", given)

    def saved(self):
        return self.page.evaluate(ON_TABLE % "table.getAll()")

    def export(self):
        with self.page.expect_download() as download:
            self.button("Export conversations").click()
        return json.loads(Path(download.value.path()).read_text())

    def load(self, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        file = {"name": "chats.json", "mimeType": "application/json", "buffer": data}
        self.page.set_input_files("input[type=file]", file)
