"""Headless Chromium, driven over the pipe form of its DevTools protocol."""

import json
import os
import select
import subprocess

from support.cluster import eventually

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


class Browser:
    """One tab. `events` holds all that it has reported."""

    def __init__(self, profile):
        # Chromium takes commands on descriptor 3, and answers on 4.
        shell = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        command = [*shell, *FLAGS, f"--user-data-dir={profile}"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0)
        self.session, self.events, self.unread, self.calls = {}, [], b"", 0

    def __enter__(self):
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        return self

    def __exit__(self, *exception):
        try:
            self.process.communicate(timeout=20)  # it ends when its input does
        finally:
            self.process.kill()

    def call(self, method, **params):
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self.receive()).get("id") != self.calls:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], 60)[0], "Chromium is silent"
            data = self.process.stdout.read(1 << 16)
            assert data, "Chromium has ended"
            self.unread += data
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def open(self, url):
        self.call("Page.navigate", url=url)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def text(self, selector="body"):
        """What a person can read in an element."""
        found = f"document.querySelector({json.dumps(selector)})"
        return self.evaluate(f"{found}?.checkVisibility() ? {found}.innerText : ''")

    def shows(self, text, selector="body"):
        eventually(lambda: text in self.text(selector), f"{selector} to show {text!r}")

    def enter(self, text):
        """Types where the focus is, and presses Enter."""
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")

    def reported(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]
