"""Lets the official transports parse esfusion's own sub-requests with the quicker parser."""

import functools
from collections.abc import Callable
from typing import Any

from esfusion.responses import parser_for
from esfusion.wire import Request


class _Parser:
    def __init__(self, theirs: Any, parse: Callable[[bytes], Any]) -> None:
        self._theirs, self._parse = theirs, parse

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def loads(self, data: bytes | str, mimetype: str | None = None) -> Any:
        try:
            return self._parse(data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data)
        except ValueError:
            return self._theirs.loads(data, mimetype)


@functools.cache
def _view_class(base: Any, attribute: str, parse: Callable[[bytes], Any]) -> type:
    return type(base.__name__, (base,), {attribute: property(lambda self: _Parser(vars(self)[attribute], parse))})


def transport_for(transport: Any, attribute: str, request: Request) -> Any:
    """The same transport, with all of its state, but another parser under `attribute`."""
    if attribute not in vars(transport):
        return transport
    view: Any = object.__new__(_view_class(transport.__class__, attribute, parser_for(request)))
    view.__dict__ = vars(transport)
    return view
