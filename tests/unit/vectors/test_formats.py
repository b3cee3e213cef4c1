import pytest

from esfusion.config.settings import read_config
from esfusion.errors import SettingError
from esfusion.responses import members
from esfusion.vectors.recipe import Recipe

RULE = {"index": "a", "text_fields": ["title", "text"], "vector_field": "vec", "embedder": "e"}


def recipe(embedder, **more):
    rule = read_config({"embedders": {"e": embedder}, "rules": [RULE | more]}).rules[0].text
    return Recipe(rule, rule.fields)


def test_stored_fingerprints_never_change():
    """Users' indices hold these. With any other value, they would all be embedded again."""
    service = {"url": "http://127.0.0.1:1", "model": "small", "document_prefix": "passage: "}
    assert (
        recipe(service).fingerprint({"title": "Hose", "text": "gr\u00fcn"})
        == "1:0b64476d5974:bdd1f3ca:68dac9afcc6468e8b99a8d630ec6e3ec"
    )
    assert (
        recipe({"model": "Xenova/all-MiniLM-L6-v2"}, passages=True).fingerprint({"title": "", "text": "x"})
        == "1:1201ef5e11e1:0d37d513:3c7e9bc930dc93f01fa69985ef242d9f"
    )
    assert recipe(service).passage_key("Hose") == "3901e7ea6f0bbb5819f142ca"


def test_a_folder_is_known_by_its_weights_and_not_by_its_path(tmp_path):
    prints = []
    for name, weights in {"here": b"1111", "moved": b"1111", "other": b"1122"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.onnx").write_bytes(weights)
        prints.append(recipe({"model": str(tmp_path / name)}).prefix)
    assert prints[0] == prints[1] != prints[2]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"embed_writes": "yes"}, "embed_writes: must be true or false"),
        ({"embed_writes": True, "text_fields": []}, "needs the rule's `text_fields`"),
        ({"passages": {"size": 5}}, "unknown setting"),
        ({"passages": {"characters": 100, "overlap": 90}}, "from 0 to 50"),
        ({"vector_field": "text"}, "must differ"),
        ({"also": [{"embedder": "e", "vector_field": "vec"}]}, "must differ"),
        ({"vector_index": {"name": "Mine"}}, "vector_index.name: must be up to 100 lower-case"),
        ({"vector_index": {"shards": 0}}, "vector_index.shards"),
        ({"filter_fields": ["ten*"]}, "filter_fields: must be whole names"),
        ({"also": [{"embedder": "f", "vector_field": "next"}]}, "also.0.embedder"),
    ],
)
def test_a_wrong_rule_is_named(more, message):
    with pytest.raises(SettingError, match=message):
        recipe({"model": "m"}, **more)


def test_values_keep_their_bytes_beside_half_a_surrogate_pair():
    values = members(b' {"\\ud83d": "\\ud83d" , "b":[1.10, {"c": "]"},2], "e": {}} ')
    assert {key: bytes(raw) for key, raw in values.items()} == {
        "\ud83d": b'"\\ud83d"',
        "b": b'[1.10, {"c": "]"},2]',
        "e": b"{}",
    }
