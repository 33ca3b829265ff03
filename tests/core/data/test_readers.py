"""Files as people save them."""

import csv
import gzip
import io
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from greenroom.core.common.errors import InvalidInputError
from greenroom.core.data.readers import json_files, records
from tests.support.rows import assistant, call, chat, user, workbook

PAIRS = [("Où est le café?", 'Là, "à gauche"; voilà'), ("007", "NA"), ("two\nlines", "=1+1"), (" padded ", "1,5")]
RECORDS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
PROPERTY = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


def as_csv(rows=PAIRS, header=("prompt", "response"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return file.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = {
    "clean.csv": as_csv(),
    "bom.csv": as_csv().encode("utf-8-sig"),
    "utf16.csv": as_csv().encode("utf-16"),
    "utf16-unmarked.csv": as_csv().encode("utf-16-be"),
    "windows.CSV": as_csv().replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": as_csv().replace("\n", "\r"),
    "semicolons.csv": as_csv(delimiter=";"),
    "declared.csv": "sep=;\n" + as_csv(delimiter=";"),
    "title.csv": "Support export, March\n\n" + as_csv(),
    "padded-title.csv": "Support export;\n;\n" + as_csv(delimiter=";"),
    "notes.csv": "Exported by,The desk\nDate,2026-01-01\n" + as_csv(),
    "blanks.csv": "\n" * 100 + as_csv([row for pair in PAIRS for row in (pair, (), ("", ""))]),
    "header.csv": as_csv(header=(" Prompt ", "RESPONSE\xa0")),
    "trailing.csv": as_csv([(*pair, "") for pair in PAIRS], ("prompt", "response", "")),
    "index.csv": as_csv([(number, *pair) for number, pair in enumerate(PAIRS)], ("", "prompt", "response")),
    "tabs.tsv": as_csv(delimiter="\t"),
    "unicode-text.txt": as_csv(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(as_csv().encode()),
    "lines.jsonl": LINES,
    "lines.json": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(RECORDS),
    "indented.jsonl": json.dumps(RECORDS, indent=2),
    "one-a-line.json": "[\n" + LINES.replace("}\n", "},\n") + "]",
    "concatenated.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "wrapped-later.json": json.dumps({"version": 1, "train": RECORDS}, indent=1),
    "fenced.json": f"```json\n// rows\n{json.dumps(RECORDS, indent=1)}\n```",
    "commas.jsonl": "# rows\n" + LINES.replace("}\n", ",}\n"),
    "by-columns.json": json.dumps({key: dict(enumerate(row[key] for row in RECORDS)) for key in RECORDS[0]}),
    "lists.json": json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
    "batches.jsonl": f"{json.dumps(RECORDS[:2])}\n{json.dumps(RECORDS[2:])}\n",
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES.splitlines()),
    "no-ending": LINES,
    "table.parquet": as_parquet(RECORDS),
    "book.xlsx": workbook(Notes=[["About"]], Rows=[["Export"], [], ["Prompt", "Response"], *PAIRS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_saved_form_gives_the_clean_files_rows(read, name):
    assert read(SAVED[name], name) == (chat(*PAIRS), {})


CELLS = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from("\",;\t\n|'= "), max_size=12)
TABLES = st.lists(st.tuples(CELLS.filter(str.strip), CELLS.filter(str.strip)), min_size=1, max_size=6)


@PROPERTY
@given(
    rows=TABLES,
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-16", "utf-32"]),
    ending=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "A title\n", "A title\n\n"]),
)
def test_any_table_comes_back_cell_for_cell(read, rows, delimiter, quoting, encoding, ending, title):
    text = title + as_csv(rows, delimiter=delimiter, quoting=quoting)
    assert read(text.replace("\n", ending).encode(encoding), "any.csv") == (chat(*rows), {})


@PROPERTY
@given(rows=TABLES, indent=st.sampled_from([None, 0, 2]), escaped=st.booleans(), chunk=st.integers(1, 40))
def test_any_json_array_comes_back_wherever_the_reads_fall(read, monkeypatch, rows, indent, escaped, chunk):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    text = json.dumps([{"prompt": p, "response": r} for p, r in rows], indent=indent, ensure_ascii=escaped)
    assert read(text, "any.json") == (chat(*rows), {})


@settings(PROPERTY, max_examples=200)
@given(name=st.sampled_from(sorted(SAVED)), data=st.data())
def test_a_mangled_file_is_read_or_refused_and_never_crashes(table, name, data):
    content = SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.integers(start, min(len(content), start + 30)) | st.just(len(content)))
    try:
        found = table(content[:start] + data.draw(st.binary(max_size=4)) + content[end:], name)
        assert found.report().rows + found.report().skipped_rows == found.dataset.records
    except InvalidInputError as error:
        assert name in str(error)


@pytest.mark.parametrize("name", ["big.csv", "big.jsonl", "big.json"])
def test_a_cell_of_a_million_characters(read, name):
    pair = ("q", "ab,\n" * 250_000)
    record = {"prompt": pair[0], "response": pair[1]}
    content = as_csv([pair]) if name == "big.csv" else json.dumps([record] if name == "big.json" else record)
    assert read(content, name) == (chat(pair), {})


def test_bad_csv_rows_keep_their_numbers_and_swallow_no_others(read):
    content = b'prompt,response\n\xc3\xa9\xc3\xa9,1\nb,"open\nc,3\nd,4,5\ne\nprompt,response\n\xff,7\nh,8\n'
    rows, skipped = read(content, "bad.csv", "utf-8")
    assert rows == chat(("éé", "1"), ("c", "3"), ("h", "8"))
    causes = {2: "quote", 4: "3 cells", 5: "response is empty", 6: "repeats the header", 7: "not valid text"}
    assert skipped.keys() == causes.keys()
    assert all(cause in skipped[row] for row, cause in causes.items())


def test_bad_lines_keep_their_numbers(read):
    good = '{"prompt": "a", "response": "b"}'
    lines = ['{"prompt": "a', good, "", "7", '{"prompt": "a"}', "[" * 5000, good.replace('"b"', '"\\ud800"'), good[:9]]
    rows, skipped = read("\n".join(lines))
    assert rows == chat(("a", "b"))
    causes = {1: "valid JSON", 3: "not a JSON object", 4: "response is empty", 5: "nests", 6: "valid text", 7: "JSON"}
    assert skipped.keys() == causes.keys()
    assert all(cause in skipped[row] for row, cause in causes.items())


def test_a_broken_cell_of_several_lines_is_one_skipped_row(read):
    rows, skipped = read('prompt,response\ncode,"f()\n print("hi")\n return a, b\n"\nq,a\n', "a.csv")
    assert (rows, list(skipped)) == (chat(("q", "a")), [1])


def test_an_index_column_and_a_row_of_known_words_do_not_move_the_header(read):
    assert read(",text\n0,a\n1,b\n", "a.csv")[0] == [{"text": "a"}, {"text": "b"}]
    assert read(",ask,say\n0,a,b\n1,c,d\n", "a.csv", prompt="ask", response="say")[0] == chat(("a", "b"), ("c", "d"))
    rows, _ = read("text,team\na,b\nquestion,answer\nc,d\n", "a.csv", prompt="text", response="team")
    assert len(rows) == 3


def test_french_punctuation_and_a_dated_title_over_unknown_columns(read):
    content = "Export;01/02/2026\nDemande;Réponse\n«\xa0Été\xa0»…;«\xa0À\xa0»\n".encode("cp1252")
    assert read(content, "a.csv", prompt="Demande", response="Réponse")[0] == chat(("«\xa0Été\xa0»…", "«\xa0À\xa0»"))


def test_a_wrapped_list_may_be_larger_than_a_row(table, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(json_files, "_CHUNK", 100)
    assert table(json.dumps({"version": 1, "train": RECORDS * 20}), "a.json").usable == 80


def test_an_unquoted_tsv_keeps_its_quotes(read):
    assert read('prompt\tresponse\n"Hi" he said\t5" wide\n', "a.tsv")[0] == chat(('"Hi" he said', '5" wide'))


def test_a_single_column_keeps_its_commas(read):
    assert read("prompt\nOne, two\nThree\n", "a.csv") == (
        [{"prompt": [user("One, two")]}, {"prompt": [user("Three")]}],
        {},
    )


def test_a_workbooks_numbers_read_as_it_shows_them(read):
    assert read(workbook(A=[["prompt", "response"], [7, 0.1 + 0.2]]), "a.xlsx")[0] == chat(("7", "0.3"))


def test_parquet_does_not_give_one_tool_call_anothers_arguments(read):
    rows = [{"messages": [user("?"), assistant("", tool_calls=[made])]} for made in (call("f", a=1), call("g", b="x"))]
    assert read(as_parquet(rows), "a.parquet")[0] == rows


def test_plain_text_is_read_by_paragraph_or_else_by_line(read):
    assert read("One\ntwo\n\n\nThree\n", "a.txt")[0] == [{"text": "One\ntwo"}, {"text": "Three"}]
    assert read("One, two\nThree\n", "a.txt")[0] == [{"text": "One, two"}, {"text": "Three"}]


def test_what_was_passed_over_or_guessed_is_said(table):
    assert "Windows-1252" in table(SAVED["windows.CSV"], "a.csv").report().warnings[0]
    assert "2 lines above the header" in table(SAVED["notes.csv"], "a.csv").report().warnings[0]
    assert "not: Notes" in table(SAVED["book.xlsx"], "a.xlsx").report().warnings[0]
    assert "not used: notes" in table("prompt,response,notes\na,b,c\n", "a.csv").report().warnings[0]


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


REFUSED = {
    "empty.csv": ("", "no usable row"),
    "header.csv": ("prompt,response\n", "only a header"),
    "blank.csv": ("prompt,response\na,\n", "Row 1 was skipped because the response is empty"),
    "unknown.csv": ("Frage,Lösung\na,b\n", "columns are: Frage, Lösung. .*--map prompt=Frage --map response="),
    "twice.csv": ("prompt,response,response\na,b,c\n", "response \\(2\\)"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-30], "not valid JSON.*line 1[56]"),
    "splits.json": (json.dumps({"train": RECORDS, "test": RECORDS}), "several lists of rows: train, test"),
    "deep.json": ("[" * 100_000, "64 levels"),
    "cut.csv.gz": (SAVED["packed.csv.gz"][:-12], "incomplete gzip"),
    "cut.parquet": (SAVED["table.parquet"][:-20], "damaged or incomplete"),
    "fake.xlsx": (as_csv(), "not really"),
    "archive.zip": (zipped("a.csv", as_csv()), "Unpack it"),
    "stray.xlsx": (workbook(A={0: ["prompt", "response"], 1_000_000: [None] * 999 + ["x"]}), "stray cells"),
    "picture.png": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4, "not text"),
    "report.doc": ("Dear reader", "Those are: .csv"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(read, name):
    with pytest.raises(InvalidInputError, match=f"{name}.*{REFUSED[name][1]}"):
        read(REFUSED[name][0], name)


@pytest.mark.parametrize(
    ("name", "opening"), [("a.csv", 'prompt,response\na,"'), ("a.json", '[{"a": "'), ("a.txt", "")]
)
def test_a_row_beyond_the_limit_is_refused(read, name, opening):
    with pytest.raises(InvalidInputError, match="over 16,000,000 characters"):
        read(opening + "x" * (records.MAX_ROW_CHARACTERS + 300_000), name)


def test_a_file_that_unpacks_beyond_the_limit_is_refused(read, store, monkeypatch):
    monkeypatch.setattr(records, "ALWAYS_UNPACKED_BYTES", 1_000_000)
    for name, content in {
        "a.csv.gz": gzip.compress(b"\n" * 9_000_000),
        "a.xlsx": zipped("xl/workbook.xml", " " * 9_000_000),
    }.items():
        with pytest.raises(InvalidInputError, match="unpacks to over"):
            read(content, name)
    assert store.datasets.all() == list((store.home.root / "staging").iterdir()) == []
