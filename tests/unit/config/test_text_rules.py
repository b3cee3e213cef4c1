import pytest

from esfusion.config.settings import read_config
from esfusion.errors import EsfusionError
from esfusion.models.embedder import find_embedder
from tests.embedders import CONFIG, RULE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embedders": {}}, "the config has none"),
        ({"rules": [RULE | {"embedder": "orign"}]}, "did you mean origin"),
        ({"rules": [{"index": "a", "text_fields": ["text"]}]}, "needs an `embedder`"),
        ({"rules": [RULE | {"text_fields": ["title^2"]}]}, "whole names"),
        ({"embedders": {"origin": {"url": "http://127.0.0.1:1", "pooling": "cls"}}}, "does not go with `url`"),
        ({"embedders": {"origin": {"model": "m", "pooling": "max"}}}, "valid choices: mean, cls, last"),
        ({"embedders": {"origin": {"model": "m", "query_prefix": 1}}}, "query_prefix: must be text"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(EsfusionError, match=message):
        read_config(CONFIG | change)


def test_a_models_folder_is_found_from_the_config(tmp_path):
    assert read_config({"embedders": {"e": {"model": "./m"}}}, tmp_path).embedders["e"].model == str(tmp_path / "m")


def test_the_name_that_an_index_records_needs_its_config():
    embedders = read_config(CONFIG).embedders
    recorded = find_embedder("origin", embedders).name
    assert find_embedder(recorded, embedders).dimensions == 2
    with pytest.raises(EsfusionError, match="give that file with --config"):
        find_embedder(recorded, {})


def test_a_configs_own_profile_named_lexical_keeps_its_meaning():
    own = {"shallow": {"profile": "lexical", "depth": 5}, "lexical": {"method": "rrf", "weights": [1, 0]}}
    config = read_config({"profiles": own})
    assert [config.profiles[name].weights_in_order for name in own] == [(1, 0), (1, 0)]
    assert read_config({"profiles": {"lexical": own["lexical"]}}).has_own_names
