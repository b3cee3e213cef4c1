import csv
import gzip
import io
import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from esfusion.corpus.records import read_records
from esfusion.errors import EsfusionError

KNOWN = ("id", "title", "text")
ROWS = [{"id": "007", "text": "Café, to go", "Kind": "a"}, {"id": "8", "text": "tea", "Kind": "b"}]


def read(folder, content, name="docs.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_records(path, KNOWN))


@pytest.mark.parametrize(
    "content",
    [
        'id,text,Kind\n007,"Café, to go",a\n8,tea,b\n',
        "id;text;Kind\n007;Café, to go;a\n8;tea;b",
        "id\ttext\tKind\n007\tCafé, to go\ta\n8\ttea\tb\n",
        '\ufeffID,Text,Kind\r\n007,"Café, to go",a\r\n8,tea,b\r\n',
        'id, text, Kind\n007, "Café, to go", a\n8, tea, b\n',
        'Drinks, by text,,\n\nid,text,Kind\n\n007,"Café, to go",a\n,,\n8,tea,b\n\n',
        "sep=;\nid;text;Kind;;\n007;Café, to go;a;;\n8;tea;b;;\n",
        'id,text,Kind\n007,"Café, to go",a\nid,text,Kind\n8,tea,b\n',
    ],
    ids=["clean", "semicolons", "tabs", "windows", "spaces", "title", "excel", "joined"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert [record.values for record in read(tmp_path, content)] == ROWS


def test_lines_count_titles_blanks_and_breaks_inside_values(tmp_path):
    records = read(tmp_path, 'Export\nid,text\n1,"two\nlines"\n\n2,next\n')
    assert [(r.line, r.values["text"]) for r in records] == [(3, "two\nlines"), (6, "next")]


def test_a_cell_that_says_text_is_not_taken_for_the_header(tmp_path):
    records = read(tmp_path, "question,kind\nWhy?,text\nHow?,video\n")
    assert [record.values["kind"] for record in records] == ["text", "video"]


def test_a_column_without_a_name_is_kept(tmp_path):
    assert read(tmp_path, ",text\n0,tea\n")[0].values == {"column_1": "0", "text": "tea"}


def test_a_long_value_is_read_whole(tmp_path):
    assert len(read(tmp_path, "id,text\n1," + "x" * 200_000)[0].values["text"]) == 200_000


def test_gzipped_json_lines_keep_their_types(tmp_path):
    content = gzip.compress(b'\xef\xbb\xbf{"ID": 7, "Tags": ["a"]}\r\n\r\n{"id": "007"}')
    assert read(tmp_path, content, "docs.JSONL.gz") == [(1, {"id": 7, "Tags": ["a"]}), (3, {"id": "007"})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,tea\n2,tea, hot\n", "line 3: .* 2 columns, but this row has 3"),
        ("a.csv", "id,text,kind\n1,tea\n", "line 2: .* 3 columns, but this row has 2"),
        ("a.csv", 'id,text\n1,"tea\n2,milk\n', "line 2: a quoted value does not end"),
        ("a.csv", "id,text,Text\n1,a,b\n", "line 1: two columns are named 'text'"),
        ("a.csv", "id,text\n1,Café\n".encode("cp1252"), "Save it as UTF-8"),
        ("a.jsonl", '{"id": 1}\n{"id": 2,\n', "line 2: not JSON"),
        ("a.json", '[{"id": 1}]', "line 1: not a JSON object"),
        ("a.jsonl.gz", gzip.compress(b'{"id": 1}')[:-9], "cannot read"),
        ("a.xlsx", "", "cannot tell the format"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(EsfusionError, match=message):
        read(tmp_path, content, name)


values = st.text(st.sampled_from([*',;|\t"\n \\07é', "\u2028", "a"])).map(str.strip)
records = st.lists(st.fixed_dictionaries({"id": values.filter(bool), "text": values, "Other": values}), min_size=1)


@seed(1)
@settings(deadline=None, database=None)
@given(
    rows=records,
    separator=st.sampled_from([",", ";", "\t", "|", "json"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    bom=st.sampled_from(["", "\ufeff"]),
    title=st.sampled_from(["", "\n", "Exported documents\n\n", "Text\n"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_whatever_is_saved_reads_back(tmp_path_factory, rows, separator, newline, bom, title, case):
    header = [case("id"), case("text"), "Other"]
    cells = [[row["id"], row["text"], row["Other"]] for row in rows]
    out = io.StringIO()
    if separator == "json":
        for row in cells:
            print(json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False), file=out)
    else:
        out.write(title)
        csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *cells])
    content = bom + out.getvalue().replace("\n", newline)
    name = "docs.jsonl" if separator == "json" else "docs.csv"
    assert [record.values for record in read(tmp_path_factory.mktemp("saved"), content, name)] == rows
