import csv
import datetime
import gzip
import io
import json

import openpyxl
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
        'id,text,Kind\n007,"Café, to go",a\n\ufeffid,text,Kind\n8,tea,b\n',
        'Title,Drinks\nAuthor,Ann\n\nid,text,Kind\n007,"Café, to go",a\n8,tea,b\n',
        'id\ttext\tKind\r\n007\t"Café, to go"\ta\r\n8\ttea\tb\r\n'.encode("utf-16"),
    ],
    ids=["clean", "semicolons", "tabs", "windows", "spaces", "title", "excel", "joined", "marks", "notes", "utf-16"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert [record.values for record in read(tmp_path, content)] == ROWS


def test_lines_count_titles_blanks_and_breaks_inside_values(tmp_path):
    records = read(tmp_path, 'Export\nid,text\n1,"two\nlines"\n\n2,next\n')
    assert [(r.line, r.values["text"]) for r in records] == [(3, "two\nlines"), (6, "next")]


def test_a_cell_that_says_text_is_not_taken_for_the_header(tmp_path):
    records = read(tmp_path, "question,kind\nWhy?,text\nHow?,video\n")
    assert [record.values["kind"] for record in records] == ["text", "video"]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_row_with_more_known_names_is_not_taken_for_the_header(tmp_path, separator, gap):
    content = f"sku,section,field,text\nA1,a,b,one\nA2,a,b,two\n{gap}A3,id,title,text\nA4,a,b,four\n"
    records = read(tmp_path, content.replace(",", separator))
    assert [record.values["sku"] for record in records] == ["A1", "A2", "A3", "A4"]


def test_a_table_inside_a_value_is_not_taken_for_the_header(tmp_path):
    [record] = read(tmp_path, 'sku,text\n1,"Save this:\n\nid,title,text\n1,a,b"\n')
    assert record.values["sku"] == "1"


@pytest.mark.parametrize(
    "texts", [['"Big sale', "tea", 'Screen 27"'], ['"Hello" world', '"whole"'], ['"open', "tea"], ['"a"', '27"']]
)
def test_quotes_are_text_in_a_tsv_that_does_not_quote(tmp_path, texts):
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert [record.values["text"] for record in read(tmp_path, content, "docs.tsv")] == texts


@pytest.mark.parametrize(
    "content",
    [
        '{"index": {"_index": "a", "_id": "007"}}\n{"text": "]{"}\n{"create": {"_id": 8}}\n{"index": {"page": 1}}\n',
        '\n{"_index": "a", "_id": "007", "_source": {"text": "]{"}}\n\n{"_id": 8, "_source": {"index": {"page": 1}}}',
        '[\n {"_id": "007",\n  "text": "]{"},\n {"_id": 8, "index": {"page": 1}}\n]',
    ],
    ids=["bulk", "hits", "list"],
)
def test_exported_json_gives_its_documents_with_their_ids(tmp_path, content):
    expected = [(2, {"_id": "007", "text": "]{"}), (4, {"_id": 8, "index": {"page": 1}})]
    assert read(tmp_path, content, "docs.json") == expected


def test_a_workbook_reads_as_its_cells_show(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "docs.xlsx"
    workbook.active.append(["Notes on the export"])
    sheet = workbook.create_sheet("Drinks")
    for row in (["Drinks"], [], [None, "ID", "Text", "Price", "Day"], [None, 7, "tea", 0.1 + 0.2]):
        sheet.append(row)
    sheet.append([None, 8.0, "milk", 2, datetime.date(2024, 1, 31)])
    sheet["B4"].number_format = "000"
    workbook.save(path)
    assert list(read_records(path, KNOWN)) == [
        (4, {"id": "007", "text": "tea", "Price": "0.3", "Day": ""}),
        (5, {"id": "8", "text": "milk", "Price": "2", "Day": "2024-01-31"}),
    ]

    sheet["D5"] = "=1+1"
    workbook.save(path)
    with pytest.raises(EsfusionError, match="line 5: the cell D5 is a formula without a result"):
        list(read_records(path, KNOWN))

    workbook.create_sheet("Food").append(["id", "text"])
    workbook.save(path)
    with pytest.raises(EsfusionError, match="several sheets with data: Drinks, Food"):
        list(read_records(path, KNOWN))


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
        ("a.json", '[{"id": 1}, 2]', "item 2 of the list is not a JSON object"),
        ("a.json", '\n[\n{"id": 1},\n{"id" 2}]', "line 4: not JSON"),
        ("a.jsonl", '{"id": 1}\n{"vector": [1,5, 2,25]}', "line 2: .* decimal commas"),
        ("a.jsonl", '{"delete": {"_id": "1"}}\n{"id": 2}', "line 1: the _bulk action 'delete'"),
        ("a.jsonl", '{"index": {}}\n{"index": {}}\n{"id": 2}', "line 1: this _bulk action has no document"),
        ("a.csv", "id,text,price\n1,tea,2\nTotal,,2\n", "line 3: the last row seems to hold totals"),
        ("a.tsv", 'text\n"Big sale\ntea\nScreen 27"\n', "line 2: cannot tell whether this quote"),
        ("a.jsonl.gz", gzip.compress(b'{"id": 1}')[:-9], "cannot read"),
        ("a.xlsx", "id,text", "as an Excel workbook"),
        ("a.pdf", "", "cannot tell the format"),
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
