"""A client that sniffs asks where the nodes listen, and then goes there. It is told that all are at the proxy."""

import re

from esfusion.errors import EsfusionError
from esfusion.proxy.exchange import Exchange
from esfusion.wire import Plan, Reply, Request

_SNIFF = re.compile(r"/_nodes/(?:[^/]+/)?(?:[\w%,]*(?:,|%2[Cc]))?http(?:(?:,|%2[Cc])[\w%,]*)?/?")
_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?")


def is_sniff(exchange: Exchange) -> bool:
    path = exchange.path
    return exchange.method == "GET" and bool(_SNIFF.fullmatch(path)) and not path.startswith("/_nodes/stats/")


def sniffed(exchange: Exchange) -> Plan[Reply]:
    if not (host := _HOST.fullmatch(exchange.headers.get("host", ""))):
        raise EsfusionError("a request for the nodes' addresses needs a Host header, to say where the proxy is")
    secure = exchange.headers.get("x-forwarded-proto", exchange.scheme) == "https"
    address = f"{host[1]}:{host[2] or (443 if secure else 80)}"
    params = {key: value for key, value in exchange.params.items() if key not in ("format", "pretty")}
    (reply,) = yield [Request("GET", exchange.path, params)]
    if not reply.ok:
        return reply
    for node in reply.body.get("nodes", {}).values():
        if http := node.get("http"):
            node["http"] = http | {"publish_address": address, "bound_address": [address]}
    return reply
