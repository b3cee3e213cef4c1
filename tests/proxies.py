"""A real proxy process, with what an operator has: its config file, its signals, its log and its metrics."""

import json
import signal
import time
from contextlib import contextmanager

import urllib3
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.entries import ProxyEntry, running_proxy


def until(condition, seconds=30):
    """Waits for something that another process does."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "it did not happen"
        time.sleep(0.01)
    return value


class Operated(ProxyEntry):
    def __init__(self, process, file, log, config, workers):
        super().__init__(process.url)
        self.process, self.file, self.config, self.workers, self._log = process, file, config, workers, log

    @property
    def log(self):
        return [json.loads(line) for line in self._log.read_text().splitlines(keepends=True) if line.endswith("\n")]

    def said(self, words):
        return [line for line in self.log if words in line["message"]]

    def reload(self, **changes):
        """Serves the config that it started with, and these changes."""
        self.file.write_text(yaml.safe_dump(self.config | changes))
        before = len(self.said("reloaded"))
        self.process.send_signal(signal.SIGHUP)
        until(lambda: len(self.said("reloaded")) == before + self.workers)

    def status(self, path):
        return urllib3.request("GET", self.url + path, retries=False, headers={"connection": "close"}).status

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        text = urllib3.request("GET", f"{self.url}/_esfusion/metrics", headers={"connection": "close"}).data.decode()
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"esfusion_{name}" and labels.items() <= s.labels.items())

    def refusals(self, setting):
        return self.metric("refusals_total", setting=setting)


@contextmanager
def operated(folder, config, workers=1, **options):
    file, log = folder / "config.yaml", folder / "proxy.log"
    file.write_text(yaml.safe_dump(config))
    with (
        log.open("w") as stderr,
        running_proxy("--config", file, "--workers", workers, stderr=stderr, **options) as run,
    ):
        yield Operated(run, file, log, config, workers)
