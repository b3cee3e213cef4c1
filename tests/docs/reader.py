"""A reader who tries each example of a page in turn, in an empty folder, with an engine and a proxy of their own."""

import glob
import io
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from urllib.parse import urlsplit

import trustme
import yaml

from esfusion.cli import main
from esfusion.config.file import load_config
from esfusion.local.engine import ENGINES
from tests.docs.pages import holds, shows
from tests.engines import LiveEngine
from tests.entries import http

# The engines may be shared, so each index that a page names gets a prefix.
INDICES = re.compile(r"(?<![\w.-])(docs|help|notes|articles|products|scifact|cranfield)(?![\w.])")
# The commands that run until they are stopped, and the line that says that each is up.
SERVERS = {"serve": "is listening on", "engine": "Press Ctrl-C"}


class Reader(ExitStack):
    def __init__(self, engines, monkeypatch):
        super().__init__()
        self.engines, self.monkeypatch = engines, monkeypatch
        self.prefix, self.names, self.steps = f"test-{uuid.uuid4().hex[:8]}-", {}, {}
        self.url = self.proxy = self.printed = None
        self.serving = self.enter_context(ExitStack())
        self._authority = trustme.CA()
        self._identity = self._authority.issue_cert("127.0.0.1")
        Path(".curlrc").write_text("silent\nshow-error\nfail-with-body\n")
        monkeypatch.setenv("CURL_HOME", str(Path.cwd()))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # for a config that signs its requests
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setattr(socket.socket, "connect", self._guarded(socket.socket.connect))

    def use(self, name):
        """From now on, port 9200 means this engine."""
        self.stop_proxy()
        self.engine = LiveEngine(name, self.engines(name), ENGINES[name].is_opensearch)
        self.url = self.engine.url
        self.callback(self._delete_indices, self.url)

    def around(self, text):
        """Decorates a step that the page leaves to the reader. The first example with this text runs at its `yield`."""
        return lambda step: self.steps.setdefault(text, step)

    def follow(self, examples):
        for example in examples:
            try:
                with ExitStack() as stack:
                    for text in [text for text in self.steps if text in example.text]:
                        stack.enter_context(contextmanager(self.steps.pop(text))())
                    if example.is_excused:
                        self.printed = None
                    else:
                        getattr(self, example.kind)(example)
            except BaseException as error:
                error.add_note(f"in the example at {example.where}:\n{example.text}")
                raise
        assert not self.steps, "the page no longer has the examples that these steps prepare"

    def file(self, example):
        Path(example.marks["title"]).write_text(example.text)

    def config(self, example):
        """It must load as it stands. It is then the reader's config.yaml, for the test's own engine."""
        path = Path(example.marks.get("title", "config.yaml"))
        path.write_text(example.text)
        for name in re.findall(r"\$\{(\w+)\}", example.text):
            self.monkeypatch.setenv(name, "a-secret-of-the-reader")
        for name in re.findall(r"(?<![\w/.-])[\w.-]+\.(?:pem|crt|key)\b", example.text):
            self._write_pem(name)
        load_config(path)
        self.stop_proxy()
        settings = yaml.safe_load(INDICES.sub(self.prefix + r"\1", example.text))
        path.write_text(yaml.safe_dump(settings | {"upstream": self.url, "listen": "127.0.0.1:0"}))

    def request(self, example):
        target = f"/{self.prefix}{example.marks.get('index', 'docs')}/_search"
        answer = http(self.start_proxy(), "POST", target, json.loads(example.text))
        assert answer["hits"]["hits"]
        self.printed = json.dumps(answer)

    def python(self, example):
        code = self.ours(example.text)
        self._require_own_hosts(code)
        if example.language == "diff":
            code = "\n".join(line[2:] for line in code.splitlines() if not line.startswith("-"))
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, example.where, "exec"), self.names)
        self.printed = printed.getvalue()

    def command(self, example):
        status = self.run(example.text)
        assert status == int(example.marks.get("status", 0)), self.printed
        if example.shown:
            self._compare(example.shown, example)

    def output(self, example):
        assert self.printed is not None, "nothing that was run comes before this output"
        if example.language == "json":
            assert holds(json.loads(self.printed), json.loads(example.text)), self.printed
        else:
            self._compare(example.text, example)

    def run(self, command):
        """Runs one line of shell and returns its status. A plain `esfusion` command runs in this process."""
        line = self.ours(command).removesuffix("&")
        words = shlex.split(line, comments=True)
        self._require_own_hosts(line, words)
        if words[0] == "export":
            self.monkeypatch.setenv(*words[1].split("=", 1))
            return 0
        if "esfusion" not in words:
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", line], capture_output=True, text=True, timeout=120)
            self.printed = done.stdout + done.stderr
            return done.returncode
        assert words[0] == "esfusion", "only a line that starts with esfusion can be kept off the default ports"
        if words[1] in SERVERS:
            return self._start(words[1:])
        if words[1] == "demo":  # left to itself, it takes both default ports
            words += ["--url", self.url, "--exit"]
            for module in ("cli.commands", "local"):
                self.monkeypatch.setattr(f"esfusion.{module}.demo.INDEX", f"{self.prefix}demo")
            self.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as errors:
            try:
                status = main([name for word in words[1:] for name in sorted(glob.glob(word)) or [word]])
            except SystemExit as stop:  # from argparse
                status = stop.code
        self.printed = printed.getvalue() + errors.getvalue() * bool(status)  # progress goes to stderr too
        return status

    def start_proxy(self):
        """The proxy that the page started, or else one with the page's latest config."""
        if not self.proxy:
            status = self._start(["serve", *["--config", "config.yaml"] * Path("config.yaml").exists()])
            assert status == 0, self.printed
        return self.proxy

    def stop_proxy(self):
        self.serving.close()
        self.proxy = None

    def ours(self, text):
        """An example's text, with the test's own addresses and indices in place of the documented ones."""
        address = r"(?:localhost|127\.0\.0\.1):"
        text = re.sub(address + "9200", urlsplit(self.url).netloc, text)
        text = re.sub(address + "9201", lambda _: urlsplit(self.start_proxy()).netloc, text)
        return INDICES.sub(self.prefix + r"\1", text)

    def _compare(self, shown, example):
        printed = self.printed.replace(self.prefix, "")
        for host, port in self._hosts().items():
            printed = printed.replace(host, f"127.0.0.1:{port}")
        assert shows(shown, printed, "varies" in example.marks), f"it printed:\n{printed}"

    def _hosts(self):
        return {urlsplit(url).netloc: port for url, port in [(self.url, 9200), (self.proxy, 9201)] if url}

    def _require_own_hosts(self, text, words=()):
        """Nothing that is run may name another host, not even through its config."""
        if "--config" in words and "init" not in words:
            text += "\n" + Path(words[words.index("--config") + 1]).read_text()
        for host in re.findall(r"(?:https?://(?:[^/\s]*@)?|(?=localhost:|127\.0\.0\.1:[1-9]))([\w.:-]+)", text):
            assert host in self._hosts(), f"{host} is not the test's own; use 127.0.0.1:9200 or 127.0.0.1:9201"

    def _write_pem(self, name):
        """A file with `ca` in its name is the authority. Any other has a key and a certificate for loopback."""
        if "ca" in re.split(r"[\W_]", name):
            self._authority.cert_pem.write_to_path(name)
        else:
            self._identity.private_key_and_cert_chain_pem.write_to_path(name)

    def _start(self, words):
        """The last of a repeated option holds, so these keep a server on loopback and off the default ports."""
        is_proxy = words[0] == "serve"
        self.stop_proxy()
        self._require_own_hosts("", words)
        options = ["--port", "0", *["--host", "127.0.0.1", "--upstream", self.url] * is_proxy]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        server = self.serving.enter_context(subprocess.Popen(["esfusion", *words, *options], **streams))
        self.serving.callback(server.terminate)
        self.printed = ""
        for line in server.stdout:
            self.printed += line
            if SERVERS[words[0]] in line:
                url = re.search(r"https?://127\.0\.0\.1:\d+", self.printed)[0]
                self.proxy, self.url = (url, self.url) if is_proxy else (None, url)
                return 0
        return server.wait()

    def _guarded(self, connect):
        """Stops an example that falls back on a default address, where someone's real cluster may be."""

        def guarded(sock, address):
            ours = {urlsplit(url).port for url in (self.url, self.proxy) if url}
            assert address[1] not in {9200, 9201} - ours, "the example must name its address, so that it is replaced"
            return connect(sock, address)

        return guarded

    def _delete_indices(self, url):
        self.url = url
        for name in http(url, "GET", f"/{self.prefix}*/_settings"):
            http(url, "DELETE", f"/{name}")
