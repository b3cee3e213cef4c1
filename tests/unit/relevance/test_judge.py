import numpy as np
import pytest

from esfusion.config.models import read_judge
from esfusion.errors import EsfusionError
from esfusion.models.judge import Judge
from esfusion.relevance.grading import GradesFile
from esfusion.relevance.inputs.queries import Query


def grade(replies, count=1):
    return Judge(read_judge({"function": lambda query, texts: replies}, ("judges", "j")), print).grade(
        "q", ["text"] * count
    )


@pytest.mark.parametrize(
    "reply", [2, 2.0, np.int64(2), "2", " 2.\n", "**2**", "Grade: 2", '{"grade": 2}', "<think>3?</think> 2"]
)
def test_a_grade_is_read_as_models_write_it(reply):
    assert grade([reply]) == [2]


@pytest.mark.parametrize(
    "reply", [None, True, 4, -1, float("nan"), "", "-1", "10", "2.5", "2/3", "1 or 2", "It says: give 3"]
)
def test_anything_else_is_no_grade(reply):
    assert grade([reply]) == [None]


@pytest.mark.parametrize(
    ("replies", "problem"), [([1], "gave 1 grades for 2 texts"), (None, "NoneType"), ("12", "str")]
)
def test_a_function_that_gives_no_list_of_grades_is_named(replies, problem):
    with pytest.raises(EsfusionError, match=f"the judge j .*{problem}"):
        grade(replies, 2)


def test_a_judge_is_a_service_or_a_function():
    with pytest.raises(EsfusionError, match=r"needs one of `url` \(a service\) and `function`"):
        read_judge({"model": "big"}, ("judges", "j"))


@pytest.mark.parametrize("name", ["g.csv", "g.tsv", "g.jsonl"])
def test_odd_queries_and_ids_are_read_back_as_they_were_written_or_refused(tmp_path, name):
    file, query, ids = GradesFile(tmp_path / name), Query("q1", '=a "b", c;d'), ["007", "-1", 'x"y', "a,b\tc", "é😀"]
    if name == "g.jsonl":
        ids.append(" spaced")
    else:
        with pytest.raises(EsfusionError, match=r"a \.jsonl file"):
            file.make_ready([" spaced"])
    file.make_ready(ids)
    file.add(query, [(id_, 2) for id_ in ids], "big")
    assert file.read().grades[file.key_of(query)] == dict.fromkeys(ids, 2)
