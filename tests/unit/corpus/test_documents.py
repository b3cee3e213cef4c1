import json

import numpy as np
import pytest

from esfusion.corpus.documents import Columns, Corpus
from esfusion.errors import EsfusionError


def write(folder, *records):
    path = folder / "corpus.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_a_table_keeps_its_ids_as_text_and_its_other_columns(tmp_path):
    path = tmp_path / "docs.csv"
    path.write_text('id,name,description,Price,vector\n007,Tea,Hot,1.50,"[1, 0.5]"\n')
    [document] = Corpus(path)
    assert (document.id, document.text, document.vector) == ("007", "Tea Hot", [1, 0.5])
    assert document.source == {"id": "007", "name": "Tea", "description": "Hot", "Price": "1.50"}


def test_documents_without_ids_are_numbered(tmp_path):
    assert [document.id for document in Corpus(write(tmp_path, {"text": "a"}, {"text": "b"}))] == ["1", "2"]


def test_named_columns_win_over_the_usual_ones(tmp_path):
    path = write(tmp_path, {"id": 1, "SKU": "x", "title": "Why?", "Answer": "So.", "text": "no", "v": [1]})
    [document] = Corpus(path, Columns(id="sku", text=("title", "answer"), vector="v"))
    assert (document.id, document.text, document.vector) == ("x", "Why? So.", [1])


def test_a_beir_folder_pairs_documents_with_rows_and_drops_zero_vectors(tmp_path):
    write(tmp_path, {"_id": "a", "title": "T", "text": "x"}, {"_id": "b", "title": "", "text": ""})
    np.save(tmp_path / "corpus.f16.npy", np.array([[1, 0.5], [0, 0]], dtype=np.float16))
    corpus = Corpus(tmp_path)
    assert [(d.id, d.text, d.vector) for d in corpus] == [("a", "T x", [1, 0.5]), ("b", "", None)]
    assert (corpus.dimensions, corpus.without_vector, corpus.first_without_text) == (2, 1, 2)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"id": "1"}, "line 2: duplicate id '1', first used on line 1"),
        ({"text": "b"}, "line 2: no id in 'id'"),
        ({"id": 2.5}, "line 2: the id 2.5 is neither text nor a whole number"),
        ({"id": "x" * 513}, "line 2: the id is longer than 512 bytes"),
        ({"id": 2, "embedding": [1, 2, 3]}, "line 2: the vector has 3 dimensions, but .* line 1 has 2"),
        ({"id": 2, "embedding": [1, None]}, "line 2: the vector must be a list of numbers"),
        ({"id": 2, "text": {"en": "b"}}, "line 2: 'text' holds an object"),
    ],
)
def test_a_bad_record_is_found_on_opening(tmp_path, second, message):
    with pytest.raises(EsfusionError, match=message):
        Corpus(write(tmp_path, {"id": 1, "text": "a", "embedding": [1, 2]}, second))


def test_unknown_columns_are_listed_with_the_option_to_use(tmp_path):
    path = write(tmp_path, {"question": "a", "answer": "b"})
    with pytest.raises(EsfusionError, match=r"--text-field.*'question', 'answer'"):
        Corpus(path)
    with pytest.raises(EsfusionError, match="did you mean answer"):
        Corpus(path, Columns(text=("anser",)))


def test_a_folder_must_hold_a_corpus_and_matching_vectors(tmp_path):
    with pytest.raises(EsfusionError, match="not a BEIR folder"):
        Corpus(tmp_path)
    write(tmp_path)
    with pytest.raises(EsfusionError, match="holds no documents"):
        Corpus(tmp_path)
    write(tmp_path, {"_id": "a", "text": "x"})
    np.save(tmp_path / "corpus.npy", np.ones((2, 3)))
    with pytest.raises(EsfusionError, match=r"holds 2 vectors, but .* 1 documents"):
        Corpus(tmp_path)
    np.save(tmp_path / "corpus.other.npy", np.ones((1, 3)))
    with pytest.raises(EsfusionError, match="several vector files"):
        Corpus(tmp_path)
