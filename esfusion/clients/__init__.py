"""The drop-in clients. They drive the search plan over the official clients' own transports."""

import importlib
import os
from typing import Any, TypeVar, cast

Client = TypeVar("Client")
_LIBRARIES = {"elasticsearch": "elasticsearch", "opensearchpy": "opensearch"}


def wrap(client: Client, fusion: Any = None, fusion_config: str | os.PathLike[str] | None = None) -> Client:
    """A copy of an official client that fuses hybrid searches.

    The two share their connections, and `client` stays as it was.
    """
    for base in type(client).__mro__:
        if name := _LIBRARIES.get(base.__module__.partition(".")[0]):
            module = importlib.import_module(f"esfusion.clients.{name}")
            if isinstance(client, module.OFFICIAL):
                return cast(Client, module.wrap(client, fusion, fusion_config))
    raise TypeError(f"wrap takes an Elasticsearch or OpenSearch client, sync or async, not {type(client).__name__}")
