"""Clients in processes that fork, as gunicorn with --preload and Celery do."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from esfusion.models.embedder import Embedder

MODEL = "Xenova/all-MiniLM-L6-v2"
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")


class Embeddings(BaseHTTPRequestHandler):
    """Notes which processes use each connection. A text ends with a process's id and one more digit."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        word, _, mark = texts[0].partition(" ")
        if mark and len(texts) == 1:
            self.server.users.setdefault(self.client_address, set()).add(mark[:-1])
        vector = self.server.vectors.get(word, self.server.vectors["fox"])  # the cut-off's probes come in batches
        data = json.dumps({"data": [{"index": at, "embedding": vector} for at in range(len(texts))]}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(data), data))


@pytest.mark.parametrize(
    ("engine", "model"), [("opensearch", "local"), ("elasticsearch", "service")], indirect=["engine"]
)
def test_children_search_log_and_exit_whatever_the_parent_had_running(engine, model, make_index, tmp_path):
    vectors = dict(zip(["fox", "tea"], Embedder(MODEL).embed(["fox", "tea"]).tolist(), strict=True))
    index = make_index(engine, [{"_id": word, "text": word, "vec": vec} for word, vec in vectors.items()], dims=384)
    with ThreadingHTTPServer(("127.0.0.1", 0), Embeddings) as service:
        service.vectors, service.users = vectors, {}
        threading.Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
        source = {"model": MODEL} if model == "local" else {"url": f"http://127.0.0.1:{service.server_port}/"}
        config = {
            "embedders": {"e": source | {"timeout": 30}},
            "rerankers": {"stuck": {"function": "__main__:stuck_in_the_parent", "timeout": 300}},
            "profiles": {"reranked": {"method": "rrf", "rerank": "stuck"}},
            "rules": [{"index": index, "text_fields": ["text"], "vector_field": "vec", "embedder": "e"}],
            "experiments": {"x": {"type": "shadow", "index": index, "arms": ["rrf", "reranked"], "log": "log"}},
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        kind = "OpenSearch" if engine.is_opensearch else "Elasticsearch"
        script = Path(__file__).with_name("preforking.py")
        command = [sys.executable, script, kind, engine.url, tmp_path / "config.yaml", index]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        service.shutdown()
    assert done.stdout == "[0, 0, 0]\n", done.stderr
    assert all(len(processes) == 1 for processes in service.users.values())
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [[arm.get("error") for arm in record["arms"]] for record in records] == [[None, None]] * 2
