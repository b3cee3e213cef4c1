"""A TCP relay in front of a real engine, which can spoil the engine's answers as a network or a dying node would."""

import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Toxic:
    """`fault` spoils the next `times` answers: "delay", "silence", "reset", "truncation" or "fragmentation"."""

    def __init__(self, upstream):
        self._upstream = ("127.0.0.1", urlsplit(upstream).port)
        self._callers, self._lock, self.port = set(), threading.Lock(), 0
        self.fault, self.times, self.delay = None, 0, 0.2
        self.requests = []  # the first line of each
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def spoil(self, fault, times=10**9):
        self.fault, self.times = fault, times

    @property
    def open_connections(self):
        return len(self._callers)

    def start(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def stop(self):
        """As if the node had been killed."""
        for each in (self._listener, *self._callers):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, caller):
        self._callers.add(caller)
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), caller, socket.create_connection(self._upstream) as engine:
            asking, answering = caller.makefile("rb"), engine.makefile("rb")
            with asking, answering:
                while request := _message(asking):
                    self.requests.append(request.partition(b" HTTP/")[0].decode())
                    engine.sendall(request)
                    if not self._answer(caller, _message(answering)):
                        break
        self._callers.discard(caller)

    def _answer(self, caller, answer):
        """Whether the connection can go on."""
        with self._lock:
            fault, self.times = self.fault if self.times > 0 else None, self.times - 1
        if fault == "silence":
            caller.recv(1)  # until the other side gives up
        elif fault == "reset":
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif fault == "truncation":
            caller.sendall(answer[:-20])
        elif fault == "fragmentation":
            for start in range(0, len(answer), 7):
                caller.sendall(answer[start : start + 7])
                time.sleep(0.0001)
        else:
            time.sleep(self.delay if fault == "delay" else 0)
            caller.sendall(answer)
        return fault in (None, "delay", "fragmentation")


def _message(stream):
    message, length, chunked = b"", 0, False
    while (line := stream.readline()) not in (b"", b"\r\n"):
        message += line
        name, _, value = line.lower().partition(b":")
        length, chunked = int(value) if name == b"content-length" else length, chunked or b"chunked" in value
    message += line + stream.read(length)
    while chunked and (size := stream.readline()):
        message += size + stream.read(int(size, 16) + 2)
        chunked = int(size, 16) > 0
    return message


@contextmanager
def toxic(upstream):
    relay = Toxic(upstream)
    try:
        yield relay
    finally:
        relay.stop()
