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
    assert document.source == {"id": "007", "name": "Tea", "description": "Hot", "Price": 1.5}


def column(folder, cells, name="price", separator=";"):
    path = folder / "docs.csv"
    path.write_text(f"text{separator}{name}\n" + "".join(f'tea{separator}"{cell}"\n' for cell in cells))
    corpus = Corpus(path)
    return [document.source[name] for document in corpus], corpus.warnings


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["100", "20.25", "", "-3", ".5"], [100, 20.25, None, -3, 0.5]),
        (["20,25", "1.234,5", "1\u00a0234", "1.500"], [20.25, 1234.5, 1234, 1500]),
        (["1,234.5", "1,500"], [1234.5, 1500]),
        (["$12.50", "$3", "-$1", "($2.50)"], [12.5, 3, -1, -2.5]),
        (["1.5E+02", "1e-05", "\u22122", "\uff11\uff12"], [150, 0.00001, -2, 12]),
        (["TRUE", "false", ""], [True, False, None]),
    ],
)
def test_a_column_of_numbers_holds_numbers(tmp_path, cells, values):
    assert column(tmp_path, cells) == (values, [])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("agent", ["12", "007"]),
        ("Zip Code", ["90210", "10115"]),
        ("productId", ["1", "2"]),
        ("version", ["1.10", "1.1"]),
        ("card", ["1", "12345678901234567890"]),
        ("part", ["12E3", "1E5"]),
        ("size", ["S", "M", "10"]),
        ("phone_number", ["5551234", "5554321"]),
        ("price_code", ["1", "2"]),
        ("ordered_by_phone", ["5551234", "5554321"]),
        ("day", ["2024-01-02", "2024-02-01T10:00:00+01:00", ""]),
        ("release", ["2024.1.5", "1.2.10-rc1", "2.0.1-rc2"]),
        ("order_id", ["25-11-2026", "13-01-2025"]),
    ],
)
def test_a_column_of_codes_stays_text(tmp_path, name, cells):
    assert column(tmp_path, cells, name) == (cells, [])


@pytest.mark.parametrize("name", ["phone_price", "mobilePrice", "SKU count", "price_per_sku", "phone_weight_g"])
def test_an_amount_holds_numbers_whatever_it_is_an_amount_of(tmp_path, name):
    assert column(tmp_path, ["999", "1200.5"], name) == ([999, 1200.5], [])


@pytest.mark.parametrize("name", ["phone_home", "zip_population", "price_mobile"])
def test_numbers_that_stay_text_for_a_name_that_may_mean_either_are_reported(tmp_path, name):
    values, [warning] = column(tmp_path, ["999", "1200"], name)
    assert values == ["999", "1200"]
    assert f"{name!r} is loaded as text, because its name" in warning


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["25 Nov 2026", "3 April 2025", ""], ["2026-11-25", "2025-04-03", None]),
        (["Nov 25, 2026", "Sept. 3rd, 2025", "01-DEC-2024"], ["2026-11-25", "2025-09-03", "2024-12-01"]),
        (["3/4/2026", "11/25/2026"], ["2026-03-04", "2026-11-25"]),
        (["03/04/2026", "25/11/2026"], ["2026-04-03", "2026-11-25"]),
        (["25.11.2026 09:30", "2026-01-02", "2026/1/5"], ["2026-11-25T09:30:00", "2026-01-02", "2026-01-05"]),
        (["11/25/2026 1:05:09 PM", "11/25/2026 12:00 am"], ["2026-11-25T13:05:09", "2026-11-25T00:00:00"]),
        (["Wed, 25 Nov 2026 00:30:00 +0100", "25 Nov 2026 8:00 GMT"], ["2026-11-24T23:30:00Z", "2026-11-25T08:00:00Z"]),
    ],
)
def test_dates_are_written_so_that_they_sort(tmp_path, cells, values):
    assert column(tmp_path, cells, "day") == (values, [])


def test_dates_in_json_are_written_so_too_but_not_in_a_title(tmp_path):
    [document] = Corpus(write(tmp_path, {"title": "25 Nov 2026", "text": "a", "day": "25 Nov 2026", "n": 1}))
    assert document.source == {"title": "25 Nov 2026", "text": "a", "day": "2026-11-25", "n": 1}


@pytest.mark.parametrize(
    ("cells", "why"),
    [
        (["01/01/2026", "03/04/2026"], "no cell shows whether '03/04/2026' on line 3 has the day or the month first"),
        (["2024-01-02", "01.02.2024"], "no cell shows whether '01.02.2024' on line 3"),
        (["25/11/2026", "11/25/2026"], "'11/25/2026' on line 3 is not"),
        (["25 Nov 2026", "31 Feb 2026"], "'31 Feb 2026' on line 3 is not"),
        (["soon", "25 Nov 2026", "26 Nov 2026"], "'soon' on line 2 is not"),
        (["11/25/26", "25-Nov-26"], "'11/25/26' on line 2 is not"),
        (["3. März 2026"], "'3. März 2026' on line 2 is not"),
        (["Nov 2026", "11/2026"], "'Nov 2026' on line 2 is not"),
    ],
)
def test_dates_that_cannot_be_read_for_sure_stay_as_they_are_with_a_warning(tmp_path, cells, why):
    values, [warning] = column(tmp_path, cells, "day")
    assert values == cells
    assert "'day' will not sort by date" in warning
    assert why in warning


def test_a_column_that_is_not_quite_numbers_is_reported(tmp_path):
    values, [warning] = column(tmp_path, ["1", "n/a"])
    assert (values, "'n/a' on line 3" in warning) == ([1, None], True)
    for cells in (["1", "about 2"], ["$1", "€2"]):
        with pytest.raises(EsfusionError, match=r"line 3: .* in the column 'price' is not a number"):
            column(tmp_path, cells)
        values, [warning] = column(tmp_path, cells, "house")
        assert values == cells
        assert f"as text, because of {cells[1]!r} on line 3" in warning


def test_a_number_with_two_readings_is_refused(tmp_path):
    assert column(tmp_path, ["1.234"], separator=",") == ([1.234], [])
    for cell, separator in (("1.234", ";"), ("1,234", ";"), ("1,234", ",")):
        with pytest.raises(EsfusionError, match=f"line 3: cannot tell whether '{cell}'"):
            column(tmp_path, ["5", cell], separator=separator)


def test_accents_are_composed_except_in_an_id(tmp_path):
    [document] = Corpus(write(tmp_path, {"id": "e\u0301", "text": "cafe\u0301"}))
    assert (document.id, document.source["text"]) == ("e\u0301", "caf\u00e9")


def test_ids_that_became_fractions_are_refused(tmp_path):
    assert Corpus(write(tmp_path, {"id": "1.0", "text": "a"}, {"id": "1.1", "text": "b"})).count == 2
    with pytest.raises(EsfusionError, match=r"every id ends in \.0"):
        Corpus(write(tmp_path, {"id": "1.0", "text": "a"}, {"id": "2.0", "text": "b"}))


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
        ({"id": "1.23457E+11"}, "line 2: .* a spreadsheet has rounded"),
        ({"id": 2, "embedding": "[1,5, 2,25]"}, "line 2: the vector .* decimal commas"),
        ({"id": 2, "embedding": "[0.5; 2,25]"}, "line 2: the vector .* decimal commas"),
        ({"id": 2, "embedding": [True, False]}, "line 2: the vector must be a list of numbers"),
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
