"""Starts `esfusion serve` as an operator does. Every test and benchmark that needs a proxy gets it here."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import urllib3
import yaml
from prometheus_client.parser import text_string_to_metric_families


def serve_command(*arguments: object) -> list[str]:
    """Returns the command for a proxy on a free port."""
    return [sys.executable, "-m", "esfusion", "serve", "--port", "0", *map(str, arguments)]


def in_checkout(folder: Path) -> dict[str, Any]:
    """Returns the options with which `running_proxy` starts the version in another folder."""
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder.absolute())}}


class Proxy(subprocess.Popen[str]):
    """A proxy's process. It has the two files only if it was started with a folder."""

    url: str
    config_file: Path
    log_file: Path

    @property
    def log(self) -> list[dict[str, Any]]:
        """The lines that it has finished writing."""
        lines = self.log_file.read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def reload(self, config: Mapping[str, Any] | str) -> None:
        """Saves a config, or a file's text, and signals the proxy. It does not wait for the outcome."""
        self.config_file.write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        self.send_signal(signal.SIGHUP)

    def takes(self, config: Mapping[str, Any]) -> bool:
        """Reloads a proxy of one worker, waits for the outcome, and returns whether it accepted the config."""
        start, deadline = self.log_file.stat().st_size, time.monotonic() + 60
        self.reload(config)
        while self.poll() is None and time.monotonic() < deadline:
            if outcome := re.search(b"(reloaded the|kept the old) config", self.log_file.read_bytes()[start:]):
                return outcome[1] == b"reloaded the"
            time.sleep(0.005)
        return False

    def metric(self, name: str, **labels: str) -> float:
        """Returns the sum of the series that have these labels."""
        url = f"{self.url}/_esfusion/metrics"
        text = urllib3.request("GET", url, headers={"connection": "close"}, timeout=60).data.decode()
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"esfusion_{name}" and labels.items() <= s.labels.items())


@contextmanager
def running_proxy(
    *arguments: object, folder: Path | None = None, config: Mapping[str, Any] | None = None, **options: Any
) -> Iterator[Proxy]:
    """Yields a proxy that is listening, and stops it afterwards.

    `arguments` are the command's, and `options` are those of `Popen`. With a `folder`, the proxy reads `config` from
    config.yaml there and logs to proxy.log. Without one, it logs to this process's stderr.
    """
    assert folder or config is None, "a config needs a folder"
    with ExitStack() as stack:
        if folder:
            config_file, log_file = folder / "config.yaml", folder / "proxy.log"
            options["stderr"] = stack.enter_context(log_file.open("w"))
            if config:
                config_file.write_text(yaml.safe_dump(config))
                arguments = ("--config", config_file, *arguments)
        proxy = stack.enter_context(Proxy(serve_command(*arguments), stdout=subprocess.PIPE, text=True, **options))
        stack.callback(proxy.terminate)
        if folder:
            proxy.config_file, proxy.log_file = config_file, log_file
        assert proxy.stdout
        listening = re.search(r"listening on (\S+),", proxy.stdout.readline())
        if not listening:
            raise RuntimeError(f"the proxy did not start: {log_file.read_text() if folder else 'see its stderr'}")
        proxy.url = listening[1]
        yield proxy
