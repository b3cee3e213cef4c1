"""Hybrid-search middleware for Elasticsearch and OpenSearch."""

import importlib
from typing import TYPE_CHECKING

from esfusion.errors import EsfusionError
from esfusion.fusion import fuse, register_method, register_normalizer

if TYPE_CHECKING:
    from esfusion.clients import wrap as wrap
    from esfusion.clients.elasticsearch import AsyncElasticsearch as AsyncElasticsearch
    from esfusion.clients.elasticsearch import Elasticsearch as Elasticsearch
    from esfusion.clients.opensearch import AsyncOpenSearch as AsyncOpenSearch
    from esfusion.clients.opensearch import OpenSearch as OpenSearch

__all__ = ["EsfusionError", "fuse", "register_method", "register_normalizer", "wrap"]

# The official clients are optional and slow to import, so they load on first use.
_LAZY = {
    "wrap": "esfusion.clients",
    "Elasticsearch": "esfusion.clients.elasticsearch",
    "AsyncElasticsearch": "esfusion.clients.elasticsearch",
    "OpenSearch": "esfusion.clients.opensearch",
    "AsyncOpenSearch": "esfusion.clients.opensearch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'esfusion' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)
