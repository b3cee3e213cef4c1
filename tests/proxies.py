"""A real proxy process, with what an operator has: its config file, its signals, its log and its metrics."""

import time
from contextlib import contextmanager

import urllib3

from benchmarks.proxy import running_proxy
from tests.entries import ProxyEntry


def until(condition, seconds=30):
    """Waits for something that another process does."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.01)
    return value


class Operated(ProxyEntry):
    def __init__(self, process, config, workers):
        super().__init__(process.url)
        self.process, self.file, self.config, self.workers = process, process.config_file, config, workers
        self.metric = process.metric

    @property
    def log(self):
        return self.process.log

    def said(self, words):
        return [line for line in self.log if words in line["message"]]

    def reload(self, **changes):
        """Serves the config that it started with, and these changes."""
        before = len(self.said("reloaded"))
        self.process.reload(self.config | changes)
        until(lambda: len(self.said("reloaded")) == before + self.workers)

    def status(self, path):
        return urllib3.request("GET", self.url + path, retries=False, headers={"connection": "close"}).status

    def refusals(self, setting):
        return self.metric("refusals_total", setting=setting)


@contextmanager
def operated(folder, config, workers=1, **options):
    with running_proxy("--workers", workers, folder=folder, config=config, **options) as process:
        yield Operated(process, config, workers)
