"""Importing documents through a real engine."""

import gzip
import io
import json

import pytest

from greenroom.core.client import ConflictError, InvalidInputError, NotFoundError
from greenroom.core.schema.data import MAX_DOCUMENT_BYTES
from tests.support.documents import PICTURE, Text, paragraph, write_docx, write_pdf
from tests.support.rows import chat, user


def passages(client, dataset):
    """The rows as a generator of questions opens them."""
    out = io.BytesIO()
    client.export_data(dataset, out, map={"prompt": "text"})
    return [json.loads(line) for line in out.getvalue().splitlines()]


def texts(client, data):
    return [row["text"] for row in client.inspect_data(data).preview]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "manual" / "more").mkdir(parents=True)
    return tmp_path / "manual"


def test_a_folder_of_documents_is_one_dataset_of_passages(client, folder):
    write_pdf(folder / "a.pdf", [[], [Text("Returns", 100, size=16), Text("Within 30 days.", 130)]])
    write_docx(folder / "more" / "test.docx", paragraph("Post", "berschrift1") + paragraph("It is free."))
    (folder / "README.md").write_text("# Shop\n\n## Hours\n\nNine to five.\n")
    (folder / "notes.txt").write_text("One.\nTwo.\n")
    (folder / "logo.png").write_bytes(b"x")
    dataset = client.add_documents(folder)
    assert (dataset.name, dataset.guess) == ("manual", {"text": "text"})
    assert passages(client, dataset) == [
        {
            "prompt": [user("Shop > Hours\n\nNine to five.")],
            "file": "README.md",
            "page": None,
            "heading": "Shop > Hours",
        },
        {"prompt": [user("Returns\n\nWithin 30 days.")], "file": "a.pdf", "page": 2, "heading": "Returns"},
        {"prompt": [user("Post\n\nIt is free.")], "file": "more/test.docx", "page": None, "heading": "Post"},
        {"prompt": [user("One.\nTwo.")], "file": "notes.txt", "page": None, "heading": ""},
    ]
    report = client.inspect_data(folder)
    assert (report.kind, report.rows, report.held_out_rows) == ("text", 4, 0)
    assert report.warnings == ["1 file not read: logo.png."]
    assert client.add_dataset(folder).id == dataset.id


def test_documents_that_cannot_be_read_do_not_stop_the_rest(client, folder):
    write_pdf(folder / "scan.pdf", [[PICTURE, Text("1", 760)]])
    write_pdf(folder / "locked.pdf", [[Text("Secret.", 100)]], encrypted=True)
    write_pdf(folder / "partly.pdf", [[Text("Typed.", 100)], [PICTURE]])
    (folder / "locked.docx").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    (folder / "empty.md").touch()
    with (folder / "huge.pdf").open("wb") as file:
        file.truncate(MAX_DOCUMENT_BYTES + 1)
    dataset = client.add_documents(folder)
    assert texts(client, dataset) == ["Typed."]
    assert [warning.split(". ")[0] for warning in dataset.warnings] == [
        "huge.pdf is over 512 MB, the limit for such a document",
        "empty.md has no text to learn from",
        "locked.docx is an encrypted or old Office file",
        "locked.pdf is encrypted",
        "scan.pdf has no text that can be read, and is probably scanned",
        "partly.pdf: No text could be read on 1 page (2), which may be scanned",
    ]
    with pytest.raises(InvalidInputError, match="None of the 2 documents can be read. huge.pdf is over.*Run OCR"):
        client.add_documents([folder / "scan.pdf", folder / "huge.pdf"])
    with pytest.raises(InvalidInputError, match="^huge.pdf is over 512 MB"):
        client.add_dataset(folder / "huge.pdf")


def test_a_list_of_paths_keeps_files_of_one_name_apart(client, folder):
    paths = [folder / "index.md", folder / "more" / "index.md"]
    for path in paths:
        path.write_text(f"In {path.parent.name}.")
    dataset = client.add_documents([*paths, paths[0]])
    assert [row["file"] for row in passages(client, dataset)] == ["index.md", "more/index.md"]
    with pytest.raises(NotFoundError, match="typo.pdf"):
        client.add_documents([paths[0], folder / "typo.pdf"])
    with pytest.raises(InvalidInputError, match="no document"):
        client.add_documents([])


def test_plain_text_is_a_list_unless_it_is_among_documents(client, folder):
    (folder / "messages.txt").write_text("Where is it?\nIt broke.\n")
    (folder / "README.md").write_text("About the messages.")
    assert texts(client, folder / "messages.txt") == texts(client, folder) == ["Where is it?", "It broke."]
    assert texts(client, client.add_documents(folder / "messages.txt")) == ["Where is it?\nIt broke."]


def test_a_folder_with_a_table_is_read_as_tables(client, folder):
    (folder / "rows.csv").write_text("prompt,response\na,b\n")
    (folder / "notes.md").write_text("# Notes\n\nOn the rows.")
    report = client.inspect_data(folder)
    assert (report.preview, report.skipped_rows) == (chat(("a", "b")), 0)
    assert report.warnings[0] == "1 file not read: notes.md." and "data documents" in report.warnings[1]
    assert texts(client, client.add_documents(folder)) == ["Notes\n\nOn the rows."]


def test_a_document_is_known_by_its_contents_and_may_be_packed(client, folder):
    write_pdf(folder / "download", [[Text("From a PDF.", 100)]])
    write_docx(folder / "letter.xlsx", paragraph("From Word."))
    (folder / "page.html.gz").write_bytes(gzip.compress(b"<p>From a page."))
    found = [texts(client, folder / name) for name in ("download", "letter.xlsx", "page.html.gz")]
    assert found == [["From a PDF."], ["From Word."], ["From a page."]]


def test_an_encoding_is_given_at_the_import_since_only_passages_are_kept(client, folder):
    (folder / "a.md").write_bytes("Příliš žluťoučký kůň.".encode("cp1250"))
    dataset = client.add_dataset(folder / "a.md", encoding="cp1250")
    assert texts(client, dataset) == ["Příliš žluťoučký kůň."]
    with pytest.raises(ConflictError, match="Import its files with that encoding"):
        client.add_dataset(dataset, encoding="latin-1")
    with pytest.raises(InvalidInputError, match="a.md is cut short, or is not utf-8"):
        client.add_documents(folder, encoding="utf-8")
