"""Settings for the backend tests that Wagtail's `modelsearch` package ships."""

import os

from modelsearch.test.settings import *  # noqa: F403

MODELSEARCH_BACKENDS = {
    "default": {
        "BACKEND": "modelsearch.backends.opensearch3",
        "URLS": [os.environ["SEARCH_URL"]],
        "INDEX_PREFIX": os.environ["SEARCH_PREFIX"],
    }
}
FIXTURE_DIRS = [os.environ["SEARCH_FIXTURES"]]
