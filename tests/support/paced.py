"""A training loop that keeps a pace, on a thread of its own."""

import threading
import time

import forebay as fb
from support import data


class Trainer(threading.Thread):
    """Spends `step` seconds on each batch, and notes what it got and how long it waited."""

    def __init__(self, loader, step):
        super().__init__()
        self.loader = loader
        self.step, self.digests, self.waits, self.done, self.failure = step, [], [], False, None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.done = True
        self.join()
        self.loader.close()
        if self.failure:
            raise self.failure

    def run(self):
        try:
            batches = iter(self.loader)
            while not self.done:
                asked = time.monotonic()
                batch = next(batches)
                self.waits.append(time.monotonic() - asked)
                self.digests.append(data.digest(batch))
                time.sleep(self.step)
        except fb.ForebayError as failure:
            self.failure = failure

    def waiting(self, steps=50):
        """The share of its last steps that it spent waiting."""
        waits = self.waits[-steps:]
        return sum(waits) / (sum(waits) + len(waits) * self.step) if len(waits) == steps else None
