"""An embedding service without a model, whose vectors can be checked. Tests and the soak watch it and break it."""

import json
import re
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DIMENSIONS = 16
REFUSED = "poison"  # a text with this word


def vector_of(text: str, model: str = "one") -> list[float]:
    """Counts the text's words in a few bins, so texts with the same words are near each other."""
    vector = [0.0] * DIMENSIONS
    vector[-1] = 0.01 + zlib.crc32(text.encode(errors="replace")) % 1000 / 1e5  # tells any two texts apart
    for word in re.findall(r"\w+", text.lower()):
        vector[zlib.crc32(f"{model} {word}".encode()) % (DIMENSIONS - 1)] += 1
    return vector


class Service(ThreadingHTTPServer):
    """`before(texts)` runs ahead of each answer, and may return a status and headers to answer with instead."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1/embeddings"
        self.reset()

    def reset(self) -> None:
        self.texts: list[str] = []  # that it has embedded
        self.models: set[str] = set()  # that it was asked for
        self.before: Callable[[list[str]], tuple[int, dict[str, str]] | None] = lambda texts: None

    def go_down(self) -> None:
        self.before = lambda texts: (401, {})  # which, unlike a 503, is not tried again after a pause


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Service

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        texts = request["input"]
        status, headers = self.server.before(texts) or (400 if any(REFUSED in text for text in texts) else 200, {})
        vectors = []
        if status == 200:
            self.server.texts += texts
            self.server.models.add(request["model"])
            vectors = [{"index": n, "embedding": vector_of(text, request["model"])} for n, text in enumerate(texts)]
        data = json.dumps({"data": vectors}).encode()
        self.send_response(status)
        for name, value in (headers | {"content-length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def running_service() -> Iterator[Service]:
    with Service() as service:
        service.handle_error = lambda *_: None  # type: ignore[method-assign]  # a caller that was killed
        threading.Thread(target=service.serve_forever, args=(0.02,), daemon=True).start()
        yield service
        service.shutdown()
