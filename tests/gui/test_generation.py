"""Generating a dataset in the window: from each start to a trained version, and the ways in which a job stops."""

import contextlib
import io
import json
import threading
import time

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QLabel

from greenroom.core.client import Client
from tests.gui.tour import calm
from tests.gui.user import PATIENCE_MS
from tests.support.aux_models import playing
from tests.support.teachers import LABELS, Capable, certain, handbook, label_of, messages, unlabelled

MARKUP = '<b>Bold</b> <img src="x.png"> &amp;'


@pytest.fixture
def open_window(open_window, qtbot):
    """The Data page counts tokens behind the dialog, which on a new engine takes longer than a closing window waits."""
    yield open_window
    turns = calm()
    qtbot.waitUntil(lambda: next(turns, "ended") == "ended", timeout=PATIENCE_MS)


@pytest.fixture
def teach(client):
    """Make archetypes of functions, and return their server."""
    with contextlib.ExitStack() as stack:
        yield lambda **teachers: stack.enter_context(playing(client, **teachers))


@pytest.fixture
def student(client, tiny_base):
    return client.add_archetype("student", base=tiny_base, quantization="none")


def rows_of(client, dataset):
    client.export_data(dataset, sink := io.BytesIO())
    return list(map(json.loads, sink.getvalue().splitlines()))


def new_archetype(user, base, has, description=""):
    # A teacher is suggested once, from the archetypes that the window has heard of.
    with Client.connect() as client:
        user.wait(lambda: len(user.window.context.store.archetypes.value) == len(client.archetypes()))
    user.go("Archetypes")
    user.click("New")
    user.click(has)
    user.type("Name", "student")
    user.type("Description", description)
    user.pick("Base model", "Another")
    user.pick("Quantization", "Full")
    user.type("Hub id or folder", str(base), enter=True)


def generate(user):
    user.go("Data")
    user.click("Generate…")
    return user.window.page("Data").generator


def give_labels(user):
    user.pick("Replies", "A label")
    user.type("Labels", ", ".join(LABELS))


def train(client, user):
    """Start the run that the Training form holds, and return the version that it makes."""
    form = user.window.page("Training").form
    user.type("Steps", "2")
    user.wait(lambda: form.figures.labels["Steps"].text() == "2")
    user.click("Start training")
    user.sees("This run made v1.0.0")
    (version,) = client.archetype("student").versions
    return version


def test_a_file_without_answers_leads_from_new_archetype_to_a_scored_version(client, teach, user, tiny_base, tmp_path):
    texts = messages(60)
    chance = {text: 0.99 - 0.01 * place for place, text in enumerate(texts)}
    server = teach(teacher=lambda talk: certain(label_of(asked := talk[-1]["content"]), chance[asked]))
    new_archetype(user, tiny_base, "A file", "Sorts messages")
    user.drop(unlabelled(tmp_path, texts), user.window.page("Archetypes").editor.start.data)
    user.click("Create and generate")
    page = user.window.page("Data")
    assert user.named("Teacher").value == "teacher"
    give_labels(user)
    user.click("Write a sample")
    user.sees("The sample: 5 rows kept")
    assert [row.question for row in page.generator.rows.rows] == texts[:5]
    assert "Sorts messages" in server.asked("teacher")[0]["messages"][0]["content"]

    # Mended instructions need another sample, and the first job goes.
    user.type("Instructions", "Fees are billing.")
    user.click("Sample again")
    user.click("Write the rest")
    user.sees("These rows are model-written, by teacher@base")
    user.sees("review from the top")
    (job,) = client.generation_jobs()
    assert (job.request.instructions, len(server.asked("teacher"))) == ("Fees are billing.", 5 + 60)
    user.sees("By teacher@base · confidence 40%")

    user.click("Train on this")
    version = train(client, user)
    assert version.provenance.dataset == job.dataset
    assert list(version.provenance.model_written) == ["teacher@base"]
    run = client.run(version.run)
    user.sees(f"It scored {run.shown(run.score)} on {run.validation_rows} held-out rows")


def test_documents_end_in_a_version_and_a_row_keeps_its_mark_and_shows_no_markup(
    client, teach, student, user, tmp_path, monkeypatch
):
    teach(teacher=Capable())
    folder = handbook(tmp_path, files=6, sections=1)
    for path in folder.iterdir():
        path.write_text(path.read_text(encoding="utf-8").replace(". ", f" `{MARKUP}`. "), encoding="utf-8")
    dialog = generate(user)
    user.click("Documents")
    user.pick("Teacher", "teacher")
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(folder))
    user.menu("Choose", "A folder…")
    user.click("Put the passage in the prompt")
    user.click("Write a sample")
    user.button("Write the rest")
    first = dialog.rows.rows[0]
    user.click("Passage")
    user.sees(first.file)
    user.sees(dialog.rows.rows[-1].passage)
    marked = [label for label in dialog.findChildren(QLabel) if MARKUP in label.text()]
    assert marked and {label.textFormat() for label in marked} == {Qt.TextFormat.PlainText}
    assert any(MARKUP in row.reply for row in dialog.rows.rows)
    user.click("Write the rest")

    page = user.window.page("Data")
    user.sees("By teacher@base · chapter-")
    before = rows_of(client, page.inspection.dataset)[0]
    mark = before["model_written"]
    assert before["messages"][0]["content"].startswith(mark["passage"])
    assert user.named("The selected row").toPlainText().endswith(f"Its passage\n{mark['passage']}")
    user.click("Edit…")
    user.tab("JSON")
    talk = [before["messages"][0], {"role": "assistant", "content": "Mended"}]
    user.named("The row as JSON").setPlainText(json.dumps({"messages": talk}))
    user.click("Save row")
    edited = user.wait(lambda: page.inspection.dataset.original and page.inspection.dataset)
    assert before["group"] and rows_of(client, edited)[0] == before | {"messages": talk}

    user.pick("Archetype", "student")
    user.click("Train on this")
    assert train(client, user).provenance.dataset == edited.id


def test_a_description_leads_from_new_archetype_to_a_version(client, teach, user, tiny_base):
    teach(teacher=Capable())
    new_archetype(user, tiny_base, "A description")
    user.sees("Fill in the Description.")
    user.type("Description", "Sorts a shop's messages")
    user.click("Create and generate")
    assert user.named("What it is for").toPlainText() == "Sorts a shop's messages"
    user.pick("Replies", "A label")
    user.type("Labels", "billing")
    user.sees("'billing' is the only label")
    give_labels(user)
    user.type("Examples", "billing: I was charged twice")
    user.type("Rows", "24")
    user.click("Write a sample")
    user.sees("situation 0.")
    user.click("Write the rest")
    user.sees("Wrote 24 rows.")
    user.click("Train on this")
    version = train(client, user)
    replies = [row["messages"][-1]["content"] for row in rows_of(client, version.provenance.dataset)]
    assert sorted(replies) == sorted(LABELS * 12)
    assert client.generation_jobs()[0].request.examples == ["billing: I was charged twice"]


def test_a_labelled_file_goes_to_training_and_nothing_yet_to_chat(client, user, tiny_base, data_file):
    new_archetype(user, tiny_base, "A file")
    user.drop(data_file, user.window.page("Archetypes").editor.start.data)
    user.wait(user.button("Create and train").isEnabled)
    user.click("Create and train")
    user.wait(lambda: user.window.current == "Training")
    form = user.window.page("Training").form
    assert (user.wait(lambda: form.plan).data.rows, form.who.value) == (12, "student")

    for name, button, page in (("idle", "Create and chat", "Chat"), ("quick", "Create", "Archetypes")):
        user.go("Archetypes")
        user.click("New")
        user.click("Nothing yet")
        user.type("Name", name)
        user.click(button)
        # The listing comes in another order, which must not bring back the archetype of the Training form.
        user.wait(lambda name=name: [one.name for one in user.store.archetypes.value][-2:] == [name, "student"])
        assert (user.window.current, user.store.current.value) == (page, name)


@pytest.mark.parametrize(
    ("name", "header", "end"),
    [("a.txt", [], ""), ("a.csv", ["text"], ""), ("a.csv", ["message"], ""), ("a.csv", ["prompt,response"], ",")],
)
def test_messages_go_to_a_teacher_however_they_were_saved(client, teach, user, tiny_base, tmp_path, name, header, end):
    teach(teacher=Capable())
    texts, path = messages(8), tmp_path / name
    path.write_text("\n".join([*header, *(text + end for text in texts)]), encoding="utf-8")
    new_archetype(user, tiny_base, "A file")
    user.drop(path, user.window.page("Archetypes").editor.start.data)
    user.wait(lambda: user.offers("Confirm columns") or user.offers("Create and generate"))
    if user.offers("Confirm columns"):
        user.click("Confirm columns")
    user.click("Create and generate")
    user.click("Write a sample")
    user.button("Write the rest")
    assert [row.question for row in user.window.page("Data").generator.rows.rows] == texts[:5]


def test_empty_answers_are_no_error_where_prompts_suffice_but_empty_prompts_are(student, user, tmp_path):
    unanswered, unasked = tmp_path / "unanswered.csv", tmp_path / "unasked.csv"
    unanswered.write_text("prompt,response\nWhere is it?,\nWho are you?,", encoding="utf-8")
    unasked.write_text("prompt,response\n,Here\n,Me", encoding="utf-8")
    picker = generate(user).form.prompts
    user.drop(unanswered, picker)
    user.sees("only the prompts can be used")
    assert "no usable row" not in user.text()
    user.drop(unasked, picker)
    user.sees("unasked.csv has no usable row")
    user.click("Cancel")
    user.drop(unanswered, user.go("Training").form.data)
    user.sees("unanswered.csv has no usable row")


def test_a_newcomer_adds_a_teacher_or_uses_the_students_own_base(client, user, tiny_base):
    new_archetype(user, tiny_base, "Documents")
    user.click("Create and generate")
    user.sees("No archetype is known to be larger than student")
    teacher = user.window.page("Data").generator.form.teacher
    assert user.offers("Add a larger model…")
    user.click("Use its own base")
    assert teacher.target == "student@base"
    user.click("Add a teacher from the catalogue")
    user.click("Add the teacher")
    user.wait(lambda: teacher.target == "teacher")
    assert client.archetype("teacher").base in [model.model for model in client.catalogue().models if model.tier]
    assert user.store.current.value == "student"


def test_it_says_that_text_would_leave_before_any_is_sent(client, teach, student, user, monkeypatch):
    server = teach(teacher=Capable())
    # The stand-in is on this machine, so only the answer about it is changed.
    monkeypatch.setattr(Client, "teacher_hosts", lambda _, teacher: ["models.example"] * (teacher == "teacher"))
    dialog = generate(user)
    user.pick("Teacher", "teacher")
    user.sees("Your text will leave this machine: the teacher may be asked at models.example.")
    assert client.generation_jobs() == server.asked("teacher") == []
    user.pick("Teacher", "student")
    user.wait(lambda: dialog.form.teacher.hosts == [])
    assert "leave this machine" not in user.text()


def test_a_sample_shows_what_was_dropped_and_cancel_deletes_its_job(client, teach, user, tmp_path):
    texts, answering = messages(20), threading.Event()
    answering.set()

    def teacher(talk):
        answering.wait(60)
        return MARKUP if talk[-1]["content"] == texts[1] else label_of(talk[-1]["content"])

    server = teach(teacher=teacher)
    dialog = generate(user)
    user.drop(unlabelled(tmp_path, texts), dialog.form.prompts)
    user.pick("Teacher", "teacher")
    user.pick("Replies", "JSON")
    user.type("JSON schema", "{oops")
    user.sees("The schema is not JSON")
    give_labels(user)
    user.click("Write a sample")
    user.sees(f"Dropped: malformed\n{texts[1]}\n{MARKUP}")
    user.click("Cancel")
    user.wait(lambda: not client.generation_jobs())

    # And while the teacher is still writing. What was typed is kept.
    answering.clear()
    asked = len(server.asked("teacher"))
    user.click("Generate…")
    user.click("Write a sample")
    user.wait(lambda: len(server.asked("teacher")) > asked)
    user.click("Cancel")
    user.wait(lambda: not client.generation_jobs())
    answering.set()
    assert not user.window.errors.text


def test_a_stopped_job_is_resumed_with_a_higher_cap_cancelled_finished_or_removed(client, teach, open_window, tmp_path):
    texts = messages(400)

    def teacher(talk):
        if texts.index(asked := talk[-1]["content"]) >= 20:
            time.sleep(0.5)
        return "perhaps" if asked == texts[0] else label_of(asked)

    teach(teacher=teacher)
    file = unlabelled(tmp_path, texts)
    unwanted = client.new_generation_job("teacher", prompts=file, name="Unwanted")
    job = client.new_generation_job("teacher", prompts=file, labels=LABELS, cap_calls=8)
    job = client.run_generation_job(job.id)
    user = open_window()
    page = user.go("Data")
    user.wait(lambda: [one.id for one in page.sidebar_list.rows[:2]] == [job.id, unwanted.id])
    user.select(page.sidebar_list, 1)
    user.click("Delete this generation job")
    user.click("Delete")
    user.wait(lambda: unwanted.id not in [one.id for one in page.sidebar_list.rows])

    user.select(page.sidebar_list, 0)
    user.sees(job.problem)
    user.sees("Dropped: 1 malformed")
    user.type("Calls", "1000")
    user.click("Resume")
    user.sees("Generating · ")
    user.wait(lambda: client.generation_job(job.id).items_done >= 20)
    user.click("Cancel")
    user.sees("Stopping")
    user.button("Resume")
    assert "reached its cap" not in user.text()
    user.click("Finish now")
    user.sees("These rows are model-written")
    job = client.generation_job(job.id)
    assert (page.inspection.dataset.id, page.inspection.dataset.records) == (job.dataset, job.rows)
    assert 19 <= job.rows < 399 and job.request.cap_calls == 1000
    assert job.id not in [one.id for one in page.sidebar_list.rows]


def test_a_finished_batch_is_trained_on(client, teach, student, user, tmp_path):
    texts = messages(12)
    teach(
        wise=lambda talk: "" if talk[-1]["content"] == texts[0] else label_of(talk[-1]["content"]), dull=lambda _: "no"
    )
    client.run_batch(client.new_batch(unlabelled(tmp_path, texts), ["dull", "wise"]).id)
    page = user.go("Chat")
    user.click("Batches")
    batches = user.named("Batches", type(page.sidebar_list))
    user.wait(lambda: batches.rows)
    user.select(batches, 0)
    user.click("Train on this")
    user.pick("Whose replies", "wise")
    user.click("Make the dataset")
    user.sees("11 rows kept, 1 dropped (1 malformed).")
    user.click("Go on to Training")
    form = user.window.page("Training").form
    assert (form.isVisible(), form.who.value) == (True, "student")
    rows = rows_of(client, form.data.dataset)
    assert [row["messages"][-1]["content"] for row in rows] == list(map(label_of, texts[1:]))
    assert user.wait(lambda: form.plan).data.rows == 11
