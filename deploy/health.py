"""`python health.py PORT` exits with 0 if the proxy on that loopback port serves, whatever the cluster's state."""

# Not http.client: the base image has no bytecode for the standard library, so each probe compiles what it imports.
import socket
import sys

port = int(sys.argv[1])
try:
    with socket.create_connection(("127.0.0.1", port), timeout=4) as connection:
        connection.sendall(b"GET /_esfusion/health HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")
        answer = connection.makefile("rb").readline()
except OSError as error:
    sys.exit(f"port {port} does not answer: {error}")
if not answer.startswith(b"HTTP/1.1 200"):
    sys.exit(f"port {port} answers {answer!r}")
