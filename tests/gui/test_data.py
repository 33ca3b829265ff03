"""The Data page."""

import json
import threading

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QAction
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QFileDialog

from greenroom.core.client import CancelledError, Client, Progress, TokenView
from greenroom.gui.pages.data import row_table
from greenroom.gui.pages.data.detail import Remarks
from greenroom.gui.widgets.notices import JobRow
from tests.gui.user import cells
from tests.support.documents import PICTURE, write_pdf

CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "007"}}}


@pytest.fixture(autouse=True)
def no_earlier_data(client):
    for dataset in client.datasets():
        client.remove_dataset(dataset)


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return path


def numbered(path, count):
    return write_lines(path, ({"prompt": f"ask {n}", "response": f"say {n}"} for n in range(1, count + 1)))


def opened(user, path):
    """The page's detail, once its first row is selected."""
    user.drop(path)
    detail = user.window.page("Data").detail
    user.sees(path.name)
    user.wait(lambda: detail.rows.current.value)
    return detail


def test_rows_are_browsed_searched_and_mended_with_no_archetype(client, user, data_file):
    detail = opened(user, data_file)
    table = detail.rows.table
    user.sees("12 usable · 1 skipped")
    user.sees("Add an archetype")
    user.wait(lambda: "What is 0 and 0?" in detail.tokens.text.toPlainText())
    user.type("Search rows", "IS 11")
    user.wait(lambda: [row[:4] for row in cells(table)] == [["12", "", "What is 11 and 11?", "22"]])
    user.type("Search rows", "")
    user.pick("Rows shown", "Skipped")
    (skipped,) = client.inspect_data(data_file).skipped
    user.wait(lambda: [(row[0], row[3]) for row in cells(table)] == [("13", skipped.reason)])

    user.click("Edit…")
    user.click("Save row")
    user.sees("The row cannot be saved")
    assert user.named("1. user").toPlainText() == "No answer"
    user.type("2. assistant", "<b>Now</b> there is")
    user.click("Save row")
    user.sees("13 usable · 0 skipped")
    edited = user.window.page("Data").inspection.dataset
    assert client.data_row(edited, 12).content["messages"][1]["content"] == "<b>Now</b> there is"
    assert not user.named("Prompt column").isEnabled()
    user.pick("Rows shown", "Edited")
    user.wait(lambda: detail.rows.current.value and detail.rows.current.value.state == "edited")
    user.click("Restore")
    user.sees("12 usable · 1 skipped")
    user.wait(user.named("Prompt column").isEnabled)


def test_only_a_few_pages_are_held_and_an_edit_keeps_the_place(client, user, tmp_path, monkeypatch):
    monkeypatch.setattr(row_table, "PAGES_KEPT", 5)
    detail = opened(user, numbered(tmp_path / "many.jsonl", 3000))
    table, bar = detail.rows.table, detail.rows.table.verticalScrollBar()
    for place in (2900, 400, 1700, 1000, 2250):
        bar.setValue(place)
        assert user.wait(lambda place=place: table.rows.record(place)).prompt == f"ask {place + 1}"
        assert len(table.rows.pages) <= 5
    user.select(table, 2251)
    QTest.keyClick(table, Qt.Key.Key_Down, Qt.KeyboardModifier.ShiftModifier)
    QTest.keyClick(table, Qt.Key.Key_Delete)
    user.wait(lambda: [table.rows.record(at).state for at in (2250, 2251, 2252)] == ["usable", "excluded", "excluded"])
    assert (bar.value(), table.selection) == (2250, [range(2251, 2253)])

    # A selection under a filter, and far beyond the pages held.
    user.type("Search rows", "ask 1")
    user.sees("1,111 rows")
    table.selectAll()
    user.click("Exclude")
    user.sees("1,113 skipped or excluded")
    assert client.data_rows(client.datasets()[0], search="ask 1", state="usable").total == 0
    assert len(client.datasets()) == 2


def test_the_token_view_is_the_engines_and_marks_each_use_without_colour(client, two_archetypes, user, tmp_path):
    path = write_lines(tmp_path / "one.jsonl", [{"prompt": "<img src=x>\nHi", "response": "word " * 8}])
    detail = opened(user, path)
    user.pick("Archetype", "bob")
    limit = client.data_lengths(path, "bob").longest - 10
    user.type("Maximum length", str(limit))
    view = client.data_tokens(path, 0, "bob", max_length=limit)
    user.wait(lambda: isinstance(detail.tokens.shown.value, TokenView) and detail.tokens.shown.value == view)
    user.wait(lambda: "10 cut off" in detail.tokens.text.toPlainText())
    user.sees("1 cut")
    marked = {"trained": "", "masked": "", "cut": ""}
    block = detail.tokens.text.document().firstBlock()
    while (block := block.next()).isValid():
        for run in block.textFormats():
            use = "trained" if run.format.fontUnderline() else "cut" if run.format.fontStrikeOut() else "masked"
            marked[use] += block.text()[run.start : run.start + run.length]
    spans = view.sequences[0].spans
    assert marked == {use: "".join(s.text for s in spans if s.use == use).replace("\n", "↵") for use in marked}
    assert all(marked.values())


def test_ambiguous_columns_are_confirmed_and_handed_to_training(two_archetypes, user, tmp_path):
    opened(user, write_lines(tmp_path / "odd.jsonl", ({"left": f"a{n}?", "right": f"b{n}"} for n in range(4))))
    user.sees("these roles are a guess")
    assert not any(user.button(name).isEnabled() for name in ("Train on this", "Export", "Exclude"))
    user.click("Confirm columns")
    user.click("More roles")
    user.pick("Text column", "left")
    user.sees("Cannot tell which columns")
    user.pick("Prompt column", "left")
    user.pick("Prompt column", "right")
    user.pick("Archetype", "bob")
    user.type("Maximum length", "900")
    user.click("Train on this")
    form = user.window.page("Training").form
    assert user.wait(lambda: form.plan).data.map == {"prompt": "right", "response": "left"}
    assert form.who.value == "bob"
    user.click("More options")
    assert user.named("max_length").text() == "900"


def test_a_rich_row_is_edited_as_text_and_as_json_and_loses_nothing(client, user, tmp_path):
    messages = [
        {"role": "user", "content": "One\r\ntwo\u00a0three"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "found"},
        {"role": "assistant", "content": "Done"},
    ]
    path = write_lines(tmp_path / "tools.jsonl", [{"messages": messages}])
    editor, expected = opened(user, path).rows.editor, client.data_row(path, 0).content
    user.click("Edit…")
    user.sees("tool_calls")
    user.type("4. assistant", "Finished")
    editor.tabs.setCurrentIndex(1)
    source = user.named("The row as JSON")
    whole = source.toPlainText().replace('"007"', '"008"').replace("two three", "two\u00a0three")
    source.setPlainText(whole[:-1])
    editor.tabs.setCurrentIndex(0)
    user.sees("This is not a row in JSON")
    assert source.isVisible()
    source.setPlainText(whole)
    user.click("Save row")
    user.sees("1 row changed")
    expected["messages"][3]["content"] = "Finished"
    expected["messages"][1]["tool_calls"][0]["function"]["arguments"]["at"] = "008"
    assert client.data_row(client.datasets()[0], 0).content == expected


def test_scored_rows_are_exported_as_pairs_and_a_dataset_is_removed(client, user, tmp_path, monkeypatch):
    rows = ({"prompt": f"q{n // 2}", "response": f"a{n}", "reward": n % 2} for n in range(8))
    opened(user, write_lines(tmp_path / "scored.jsonl", rows))
    out = tmp_path / "missing" / "pairs.jsonl"
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(out), ""))
    user.click("Export")
    user.pick("Kind", "Preference")
    user.type("Maximum pairs", "3")
    user.click("Export…")
    user.sees("Cannot write")
    out.parent.mkdir()
    user.click("Export…")
    user.sees("Wrote 3 rows")
    assert [sorted(json.loads(line)) for line in out.read_text().splitlines()] == [["chosen", "prompt", "rejected"]] * 3
    user.click("Remove dataset")
    user.click("Remove")
    user.sees("Import your data")
    assert client.datasets() == []


def test_a_folder_the_sample_and_a_hub_id_are_imported(user, tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    for count in (2, 3):
        numbered(tmp_path / "parts" / f"{count}.jsonl", count)
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path / "parts"))
    page = user.go("Data")
    user.click("Choose a folder…")
    user.sees("5 usable")
    ways = {action.text(): action for action in page.findChildren(QAction)}
    ways["The sample"].trigger()
    user.sees("support-triage.csv")
    user.wait(lambda: len(page.sidebar_list.rows) == 2)
    user.select(page.sidebar_list, 1)
    user.sees("5 usable")

    # The Hub is not asked: what matters here is what the window sends.
    asked = []
    monkeypatch.setattr(Client, "add_dataset", lambda _, source, **__: asked.append(source) or page.inspection.dataset)
    ways["From the Hub…"].trigger()
    user.type("Hub id", " owner/name@test", enter=True)
    user.wait(lambda: asked == ["hf:owner/name@test"])


@pytest.mark.parametrize("call", ["add_dataset", "inspect_data"])
def test_a_slow_import_or_reading_shows_progress_and_is_cancelled(user, data_file, monkeypatch, call):
    def endless(*_, on_progress, cancel, **__):
        on_progress(Progress(message="Slow going", done=1, total=4))
        while not cancel.cancelled:
            threading.Event().wait(0.01)
        raise CancelledError("Cancelled.")

    with monkeypatch.context() as patch:
        patch.setattr(Client, call, endless)
        user.drop(data_file)
        user.sees("25%")
        # The listing can show the file before its import has returned, which then opens it again.
        user.wait(lambda: call == "add_dataset" or not user.window.page("Data").importer.findChildren(JobRow))
        user.click("Cancel")
        user.wait(lambda: not user.offers("Cancel"))
    if call == "inspect_data":
        user.click("Read again")
        user.sees("12 usable")
    else:
        user.sees("Import your data")


def test_a_folders_many_remarks_take_one_line(user, tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(1, 39):
        (tmp_path / "many" / f"{number}.json").write_text(json.dumps({f"list{number}": [{"text": "a"}]}))
    detail = opened(user, tmp_path / "many")
    assert detail.findChild(Remarks).height() < 40
    user.click("37 more")
    user.sees("its list 'list9'")


def test_another_encoding_and_a_context_column_are_chosen(user, tmp_path):
    (path := tmp_path / "a.csv").write_bytes("page,prompt,response\nSeite,Größe,süß\n".encode("cp850"))
    table = opened(user, path).rows.table
    user.pick("Encoding", "cp850")
    user.wait(lambda: [row[2:4] for row in cells(table)] == [["Größe", "süß"]])
    user.click("More roles")
    user.pick("Context column", "page")
    user.wait(lambda: [row[2:4] for row in cells(table)] == [["Seite Größe", "süß"]])


def test_columns_that_say_nothing_are_not_cast_by_their_order(user, tmp_path):
    user.drop(write_lines(tmp_path / "odd.jsonl", [{"left": "a", "right": "b"}]))
    user.sees("Choose a column for each role")
    assert not user.offers("Confirm columns")
    user.pick("Prompt column", "right")
    user.pick("Response column", "left")
    user.wait(lambda: [row[2:4] for row in cells(user.window.page("Data").detail.rows.table)] == [["b", "a"]])


def test_documents_are_dropped_together_or_chosen(client, user, tmp_path, monkeypatch):
    (tmp_path / "a.md").write_text("# Post\n\nIt is free.")
    (tmp_path / "b.txt").write_text("One.\nTwo.")
    user.drop([tmp_path / "a.md", tmp_path / "b.txt", write_pdf(tmp_path / "scan.pdf", [[PICTURE]])])
    user.sees("scan.pdf has no text that can be read")
    user.sees("2 usable")
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([str(tmp_path / "b.txt")], ""))
    user.menu("Import", "Documents…")
    user.sees("1 usable")
    assert [(found.name, found.records) for found in client.datasets()] == [("b.txt", 1), ("a.md and 2 more", 2)]
