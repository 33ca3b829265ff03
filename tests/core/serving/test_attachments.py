"""Files attached to a chat message."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from greenroom.core.client import Attachment, InvalidInputError, NotFoundError
from greenroom.core.schema.attachments import MAX_ATTACHED_CHARACTERS, split_attachments, with_attachments
from tests.support.aux_models import scripted
from tests.support.documents import PICTURE, lines, paragraph, write_docx, write_pdf

SOURCE = 'def größe():\n\treturn "```"  # <b>é</b>\n\n\n'
AWKWARD = st.lists(st.sampled_from(["`", "```", "\n", "\n\n", " ", "x", "Attached file: a\n```\n"])).map("".join)


@given(st.lists(AWKWARD, max_size=3), st.sampled_from(["", "Why?", "```\ncode\n```", "Attached file: none"]))
def test_no_file_can_end_its_own_quotation(texts, typed):
    attachments = [Attachment(name="a `b`.txt", text=text) for text in texts]
    assert split_attachments(with_attachments(typed, attachments)) == (typed, attachments)


def test_text_is_attached_as_it_is_however_it_was_saved(client, tmp_path):
    windows = SOURCE.replace("\n", "\r\n")
    for name, data in {
        "a.py": SOURCE.encode(),
        "Makefile": windows.encode("utf-8-sig"),
        "a.md": windows.encode("utf-16"),
        "a.log.gz": gzip.compress(SOURCE.encode()),
    }.items():
        (tmp_path / name).write_bytes(data)
        assert client.read_attachment(tmp_path / name) == Attachment(name=name, text=SOURCE)
    (tmp_path / "old.txt").write_bytes("Łódź".encode("cp1250"))
    assert client.read_attachment(tmp_path / "old.txt", encoding="cp1250").text == "Łódź"
    with pytest.raises(InvalidInputError, match=r"old\.txt is cut short, or is not utf-8"):
        client.read_attachment(tmp_path / "old.txt", encoding="utf-8")


def test_a_documents_text_is_sent_and_saved_with_the_message_and_no_dataset_is_made(client, tmp_path):
    word = write_docx(tmp_path / "terms.docx", paragraph("Refunds", "berschrift1") + paragraph("Within 30 days."))
    pdf = client.read_attachment(write_pdf(tmp_path / "a.pdf", [lines("Parcels take a week.", 300), [PICTURE]]))
    assert "No text could be read on 1 page (2)" in pdf.warnings[0]
    talk, datasets = client.new_conversation().id, client.datasets()
    with scripted(client, "ada") as server:
        client.chat("ada", "How long?", attach=[word, pdf], conversation=talk)
    saved = client.conversation(talk)
    assert server.bodies("chat/completions")[0]["messages"][-1]["content"] == saved.turns[0].content
    assert saved.turns[0].content == (
        "Attached file: terms.docx\n```\n# Refunds\n\nWithin 30 days.\n```\n\n"
        "Attached file: a.pdf\n```\nParcels take a week.\n```\n\nHow long?"
    )
    assert (saved.title, client.datasets()) == ("How long?", datasets)


def test_a_file_that_cannot_be_attached_is_refused_with_the_cause(client, tmp_path):
    (tmp_path / "photo.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 20)
    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "long.txt").write_text("x" * (MAX_ATTACHED_CHARACTERS + 1))
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(2**30)
    write_pdf(tmp_path / "scan.pdf", [[PICTURE]])
    (tmp_path / "folder").mkdir()
    for name, cause in {
        "photo.png": "is not text",
        "blank.txt": "has no text",
        "long.txt": "has over 1,000,000 characters",
        "huge.log": "is over 32",
        "scan.pdf": "has no text that can be read, and is probably scanned",
        "folder": "is a folder",
    }.items():
        with pytest.raises(InvalidInputError, match=f"{name} {cause}"):
            client.read_attachment(tmp_path / name)
    with pytest.raises(NotFoundError):
        client.read_attachment(tmp_path / "gone.txt")


def test_a_file_that_overflows_the_context_is_named_and_loads_nothing(client, tiny_base):
    client.add_archetype("a", base=tiny_base, quantization="none")
    with pytest.raises(InvalidInputError, match=r"does not fit with a\.txt attached.* context of 2,048 tokens"):
        client.chat("a", "Why?", attach=Attachment(name="a.txt", text="x" * 3000))
    assert client.status().bases == []
