"""A TCP relay that adds a round-trip delay: `python -m benchmarks.delay URL MILLISECONDS` prints its own URL."""

import socket
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from urllib.parse import urlsplit


def _carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    underway: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            while (parcel := underway.get())[1]:
                time.sleep(max(0.0, parcel[0] - time.monotonic()))
                sink.sendall(parcel[1])
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    with suppress(OSError):
        while data := source.recv(1 << 20):
            underway.put((time.monotonic() + seconds, data))
    underway.put((0, b""))


def main() -> None:
    target, one_way = urlsplit(sys.argv[1]), float(sys.argv[2]) / 2000
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        while True:
            ends = listener.accept()[0], socket.create_connection((target.hostname, target.port))
            for source, sink in (ends, ends[::-1]):
                threading.Thread(target=_carry, args=(source, sink, one_way), daemon=True).start()


if __name__ == "__main__":
    main()
