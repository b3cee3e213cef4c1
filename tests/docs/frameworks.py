"""The index `notes`, as each framework fills it for its example. tests/frameworks checks the rankings."""

import asyncio
import inspect
from contextlib import contextmanager

from tests.entries import http
from tests.frameworks import conftest, test_haystack, test_langchain, test_llama_index
from tests.frameworks.notes import IDS, METADATA, QUESTION, TEXTS, embed
from tests.tap import tapping


def fill_notes(reader):
    reader.use("elasticsearch")
    tap = reader.enter_context(tapping(reader.url))
    tap.before, reader.url = conftest.answer_info, tap.url
    inspect.unwrap(test_haystack.inference)(tap)
    loop = reader.enter_context(asyncio.Runner()).get_loop()
    reader.enter_context(contextmanager(inspect.unwrap(test_llama_index.nested_loop))(loop))
    index, names = reader.ours("notes"), reader.names
    names.update(embeddings=test_langchain.Angles(), vector=embed(QUESTION))

    def search_and_delete():
        yield
        assert "fox" in str(names.pop("results"))
        http(reader.url, "DELETE", f"/{index}")

    @reader.around("langchain_elasticsearch")
    def langchain():
        test_langchain.fill(index, es_url=reader.url).close()
        yield from search_and_delete()

    @reader.around("llama_index.vector_stores.elasticsearch")
    def llama_index():
        with test_llama_index.elasticsearch_store(index, es_url=reader.url) as store:
            store.add(test_llama_index.nodes())
        yield from search_and_delete()
        names["store"].close()

    @reader.around("haystack_integrations")
    def haystack():
        with test_haystack.filled_store(reader.url, index):
            yield from search_and_delete()

    @reader.around("elasticsearch.dsl")
    def dsl():
        yield from langchain()
        assert "fox" in names["response"].hits[0].text

    @reader.around("pipelines:")
    def change_engine():
        reader.use("opensearch")
        yield

    @reader.around("OpenSearchVectorSearch")
    def langchain_on_opensearch():
        with test_langchain.opensearch_store(reader.url, index) as store:
            store.add_texts(TEXTS, METADATA, IDS, engine="lucene")
        yield from search_and_delete()

    @reader.around("OpensearchVectorStore")
    def llama_index_on_opensearch():
        with test_llama_index.opensearch_store(reader.url, index, None, loop) as store:
            store.add(test_llama_index.nodes())
        yield from search_and_delete()
        loop.run_until_complete(names["store"].client.aclose())
