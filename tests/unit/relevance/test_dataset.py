import json

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from esfusion.corpus.files import read_json
from esfusion.errors import EsfusionError
from esfusion.relevance.inputs.activity import judgments_from
from esfusion.relevance.inputs.dataset import read_dataset
from esfusion.relevance.inputs.judgments import grade_of
from esfusion.relevance.inputs.queries import fill

RATINGS = [{"_id": "007", "rating": 2}]
MATCH = {"query": {"bool": {"filter": {"match": {"team": "x"}}, "must": {"match": {"text": {"query": "red fox"}}}}}}
TEMPLATES = [{"id": "t", "template": {"source": {"query": {"match": {"text": "{{words}}"}}}}}]
TEMPLATED = {"id": "a", "template_id": "t", "params": {"field": "text", "words": "red fox"}, "ratings": RATINGS}

RATED = {"query": "red fox", "ratings": [{"docId": "007", "rating": "2.000"}]}
JUDGMENT_LIST = {"name": "Animals", "judgmentRatings": [RATED, {"query": "owl", "ratings": []}]}
QUERY_SET = {"name": "Animals", "querySetQueries": [{"queryText": "red fox", "referenceAnswer": "A fox"}]}


@pytest.fixture
def read(tmp_path):
    def read(*files):
        for name, text in files:
            (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return read_dataset(*(tmp_path / name for name, _ in files))

    return read


@pytest.mark.parametrize(
    "files",
    [
        [("quepid.csv", "query,docid,rating\nred fox,007,2.0\nred fox,008,\nunrated,,\n")],
        [("detailed.csv", "Case Name,Query Text,Doc ID,Title,Rating\nc,red fox,007,Fox,2\n")],
        [("sheet.tsv", "Our ratings\n\nQuery\tDocument\tGrade\nred fox\t007\t2\n")],
        [("list.txt", "red fox\n\nother, query\n"), ("j.csv", "query;doc_id;rating\nred fox;007;2\n")],
        [("marco.tsv", "1\tred fox\n"), ("j.csv", "query,doc_id,rating\nred fox,007,2\n")],
        [("q.csv", "qid,query\n1,red fox\n"), ("qrels.txt", "1 0 007 2\n")],
        [("topics", "<top>\n<num> Number: 051\n<title> Topic: red\n fox\n<desc> x\n</top>"), ("qrels", "51 Q0 007 2")],
        [("t.xml", '<topics><topic number="1"><query>red fox</query></topic></topics>'), ("j.qrels", "1 0.5 007 2")],
        [("eval.json", {"requests": [{"id": "a", "request": MATCH, "ratings": RATINGS}]})],
        [("eval.json", {"templates": TEMPLATES, "requests": [TEMPLATED]})],
        [("list.json", JUDGMENT_LIST)],
        [("set.json", json.dumps(QUERY_SET, indent=2)), ("list.json", json.dumps(JUDGMENT_LIST, indent=2))],
        [("fetched.json", {"hits": {"hits": [{"_id": "x", "_source": JUDGMENT_LIST}]}})],
        [("workbench.csv", "query,docId,rating\nred fox,007,2.000\n")],
    ],
)
def test_each_format_gives_the_same_query_and_judgment(read, files):
    dataset = read(*files)
    assert [(query.text, dataset.judgments[query.id]) for query in dataset.queries] == [("red fox", {"007": 2})]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([("j.csv", "query,docid,rating\na,1,good\n")], "line 2: the grade 'good'"),
        ([("j.csv", "query,docid,rating\na,1,1\na,1,2\n")], "line 3: '1' has the grades 1 and 2"),
        ([("j.csv", "query,docid,stars\na,1,1\n")], "'stars'"),
        ([("qrels.txt", "1 0 d 1\n")], "no query text"),
        ([("q.tsv", "1\ta\n1\tb\n")], "line 2: the id '1'"),
        ([("q.txt", "a\n"), ("qrels", "1 0 d 1\n")], "the same ids"),
        ([("q.txt", "a\n"), ("qrels", "1 0 d 1\n1 0 d\n")], "line 2"),
        ([("q.tsv", "red fox\t120\nowl\t7\n")], "line 1: .* '120' seems to be a count"),
        ([("q.txt", "phrase\tclicks\nred fox\t120\nowl\t7\n")], "line 2: .* seems to be a count"),
        ([("q.tsv", "number\tphrase\n1\tred fox\n")], "line 1: this seems to be a header"),
        ([("q.txt", "Report\n1\tred fox\n")], "line 1: without a header"),
        ([("q.csv", 'query,vector\na,"[1,5, 2,25]"\n')], "line 2: .* decimal commas"),
        ([("j.csv", "query;docid;rating\na;1;1,000\n")], "line 2: .* thousands"),
        ([("j.csv", "query;docid;rating\na;1;250\na;2;1.000\n")], "line 3: .* thousands"),
        ([("j.json", json.dumps(JUDGMENT_LIST, indent=1).replace("2.000", "good"))], "line 8: the grade 'good'"),
        ([("j.json", {"judgmentRatings": [{"query": "a"}]})], "Workbench.*'ratings' is missing"),
        ([("j.json", {"querySetQueries": "a"})], "Workbench"),
        ([("j.csv", "query,docid,rating\na,1.0,1\n")], "every id ends in"),
        ([("q.txt", "1;red fox\n2;owl\n")], "an id or a count"),
        ([("q.txt", "phrase,clicks\nred fox,120\nowl,7\n")], "an id or a count"),
        ([("e.json", {"requests": [{"id": "a", "request": {"query": {"match": {}}}}]})], "has no match query"),
        ([("q.txt", "")], "no queries"),
        ([("e.json", {"requests": [{"id": "a", "request": MATCH}]})], "request 1.*'ratings' is missing"),
    ],
)
def test_a_mistake_is_named(read, files, cause):
    with pytest.raises(EsfusionError, match=cause):
        read(*files)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.tsv", "query\tcount\nred fox\t120\ntitle\t7\n"),
        ("q.txt", "Count\tSearch Term\n120\tred fox\n7\ttitle\n"),
        ("q.txt", "query,count\nred fox,120\ntitle,7\n"),
        ("q.tsv", "Last week\n\nTop queries\tClicks\nred fox\t120\ntitle\t7\n"),
        ("q.txt", "Last week\n\nQuery\nred fox\ntitle\n"),
        ("q.txt", "red fox\n\ntitle\n"),
        ("q.tsv", "1\tred fox\n2\ttitle\n"),
        ("q.json", [{"query": "red fox", "requests": 120}, {"query": "title"}]),
    ],
)
def test_only_the_queries_are_searched_for(read, name, text):
    assert [query.text for query in read((name, text)).queries] == ["red fox", "title"]


@pytest.mark.parametrize(
    "judgments",
    [
        ("j.csv", "qid,doc_id,rating\n1,d,2.5\n"),
        ("j.csv", "qid;doc_id;rating\n1;d;2,5\n"),
        ("j.tsv", "query-id\tcorpus-id\tscore\n1\td\t2.5\n"),
        ("j.json", [{"qid": 1, "doc_id": "d", "rating": 2.5}]),
        ("qrels.txt", "1 0 d 2.5\n"),
    ],
)
def test_a_grade_may_be_a_fraction(read, judgments):
    assert read(("q.tsv", "1\tred fox\n"), judgments).judgments == {"1": {"d": 2.5}}


def test_judgments_in_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Query", "Doc ID", "Rating"], ["red fox", 12, 2.5], ["red fox", "007", 0]):
        workbook.active.append(row)
    workbook.save(tmp_path / "j.xlsx")
    assert read_dataset(tmp_path / "j.xlsx").judgments == {"red fox": {"12": 2.5, "007": 0}}


def test_a_file_that_is_no_log_is_named_as_the_cause(tmp_path):
    (tmp_path / "clicks.csv").write_text("query,doc_id\nred fox,007\n")
    with pytest.raises(EsfusionError, match="2 lines are not records of an experiment's log"):
        judgments_from([tmp_path / "clicks.csv"])


def test_decimal_commas_in_a_template_are_refused(tmp_path):
    (tmp_path / "t.json").write_text('{"text": "\\": [1,5, 2]", "a": [1,2,3],\n"weights": [0,3, 0,7]}')
    with pytest.raises(EsfusionError, match=r"line 2: .* decimal commas"):
        read_json(tmp_path / "t.json")


def test_what_is_left_out_is_reported(read):
    notes = read(("q.tsv", "1\ta\n2\tb\n"), ("qrels", "1 0 d 1\n3 0 d 1\n")).notes
    assert "1 of 2 queries" in notes[0]
    assert "'3'" in notes[1]


def test_a_beir_folder_keeps_quotes_in_ids_and_each_vector_with_its_query(tmp_path):
    (tmp_path / "queries.jsonl").write_text('{"_id": "a", "text": "x"}\n{"_id": "\\"b\\" c", "text": "y"}\n')
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels" / "test.tsv").write_text('query-id\tcorpus-id\tscore\n"b" c\td 1\t3\n')
    np.save(tmp_path / "queries.npy", np.eye(2))
    dataset = read_dataset(tmp_path)
    assert dataset.judgments == {'"b" c': {"d 1": 3}}
    assert [query.vector.tolist() for query in dataset.queries] == [[0, 1]]
    with pytest.raises(EsfusionError, match="valid choices: test"):
        read_dataset(tmp_path, split="dev")


@given(st.text() | st.sampled_from(['", "size": 0', "{{vector}}", r"\1 \g<0>"]))
def test_query_text_in_a_template_stays_text(text):
    filled = fill({"a": ["{{query}}", "q: {{ query }}"], "v": "{{vector}}"}, {"query": text, "vector": [1]})
    assert filled == {"a": [text, f"q: {text}"], "v": [1]}


def test_query_text_becomes_neither_query_syntax_nor_a_script():
    filled = fill({"query_string": {"query": "title:({{query}})"}}, {"query": "a) OR b:*"})
    assert filled["query_string"]["query"] == r"title:(a\) \OR b\:\*)"
    with pytest.raises(EsfusionError, match="would run as code"):
        fill({"script": {"source": "'{{query}}'"}}, {"query": "a"})


IN_TWO = [{"_index": "a", "_id": "007", "rating": 2}, {"_index": "b", "_id": "007", "rating": 0}]


@pytest.mark.parametrize(
    "file",
    [
        ("j.csv", "query_id,query,Index,doc_id,grade\n1,red fox,a,007,2\n1,red fox,b,007,0\n"),
        ("j.jsonl", "".join(json.dumps({"query": "red fox"} | each) + "\n" for each in IN_TWO)),
        ("eval.json", {"requests": [{"id": "a", "request": MATCH, "ratings": IN_TWO}]}),
    ],
)
def test_one_id_has_a_grade_in_each_index_that_is_named(read, file):
    (grades,) = read(file).judgments.values()
    assert [grade_of((index, "007"), grades) for index in "abc"] == [2, 0, 0]
    assert len(grades) == 2


def test_workbenchs_query_set_needs_no_judgments(read):
    assert [query.text for query in read(("set.json", QUERY_SET)).queries] == ["red fox"]


def test_grades_may_have_three_decimals(read):
    table = "query,docId,rating\na,1,100.000\na,2,0.000\na,3,1.000\n"
    assert read(("j.csv", table)).judgments == {"a": {"1": 100, "2": 0, "3": 1}}


@pytest.mark.parametrize("text", ["why " * 200 + "so", "é" * 300, "2.0", "1.5E+10"], ids=lambda text: text[:8])
def test_the_rules_for_ids_do_not_apply_to_a_querys_text(read, text):
    table = "j.csv", f"query,doc_id,rating\n{text},007,2\n"
    assert read(table).judgments == read(("q.txt", text), table).judgments == {text: {"007": 2}}


def test_a_querys_id_may_be_longer_than_a_documents(read):
    id_ = "q" * 600
    assert read(("q.csv", f"qid,query\n{id_},fox\n"), ("qrels", f"{id_} 0 007 2")).judgments == {id_: {"007": 2}}
