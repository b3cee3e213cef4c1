"""A short run of `python -m benchmarks.fuzz`. A failure prints the options that repeat it."""

import pytest

from benchmarks.fuzz.configs import fuzz_configs
from benchmarks.fuzz.proxies import fuzz_searches
from benchmarks.fuzz.tally import Tally

SEED = 1


@pytest.mark.thorough
def test_no_search_gets_a_500_or_a_broken_answer(engines):
    tally, count = Tally(), 500
    urls = {name: engines(name) for name in ("opensearch", "elasticsearch")}
    fuzz_searches(urls, SEED, range(count), tally, patience=120)
    assert tally.failures == []
    assert tally.counts.total() == count
    assert tally.fused > count / 4


def test_a_config_file_loads_or_is_refused_without_its_secrets():
    tally = fuzz_configs(SEED, range(1500))
    assert tally.failures == []
    assert tally.counts["valid config", "loaded"] > 50
    assert tally.counts["text config", "refused"] > 50
