"""Batch inference over a file."""

import contextlib
import csv
import json
import tracemalloc

import pytest

from greenroom.core.client import Cancel, Client, ConflictError, InvalidInputError, NotFoundError, UnavailableError
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.batches import BatchExportRequest, BatchItemsQuery, NewBatch
from greenroom.core.schema.chat import Reply
from greenroom.core.services.batches.export import export_batch
from greenroom.core.services.batches.service import MOST_FAILURES_IN_A_ROW, Batches
from tests.support.engines import eventually, kill_engine
from tests.support.models import make_adapter, make_base

GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def adapter(tiny_base, tmp_path_factory):
    return make_adapter(tiny_base, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def endless_base(tmp_path_factory):
    """Its top token never changes and its context is long: a reply goes on until it is stopped."""
    folder = tmp_path_factory.mktemp("models") / "endless"
    return make_base(folder, max_position_embeddings=100_000, initializer_range=1e-9, seed=1)


@pytest.fixture
def cast(client, tiny_base, adapter):
    client.add_archetype("a", base=tiny_base, adapter=adapter, quantization="none")
    client.add_archetype("b", base=tiny_base, quantization="none")
    yield
    with Client.connect() as again:
        for batch in again.batches():
            again.delete_batch(again.stop_batch(batch.id).id)


def write_csv(path, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def prompts(folder, count):
    return write_csv(folder / "prompts.csv", ["prompt"], *([f"item {number}"] for number in range(count)))


def replies(client, batch):
    return [item.reply for item in client.batch_items(batch, limit=1000)]


class Echo:
    """In the dispatcher's place, for tests of the bookkeeping alone."""

    def __init__(self, answer=lambda target, question: None, width=2):
        self.answer, self.asked, self.concurrency = answer, 0, lambda *_: width

    def reply(self, target, question, task):
        assert not question.interactive
        self.asked += 1
        self.answer(target, question)
        return Reply(archetype=target.name, text=question.messages[-1]["content"])


def echo_batch(driver, echo, path, targets, **fields):
    batches = Batches(driver.engine.store, driver.engine.library, echo)
    return batches, batches.add(NewBatch(dataset=driver.dataset(path), targets=targets, **fields), OperationContext())


def test_results_keep_request_order_and_one_failure_spoils_no_other(client, cast, tmp_path):
    rows = [["7", "=1+1", "Be brief", "2"], ["8", "", "", "x"], ["9", "x" * 3000, "", ""], ["10", "last", "", ""]]
    path = write_csv(tmp_path / "in.csv", ["id", "ask", "role", "gold"], *rows)
    columns = {"prompt": "ask", "system": "role", "response": "gold"}
    made, seen = client.new_batch(path, ["a", "B"], map=columns, **GREEDY), []
    assert (made.status, made.total, [skip.row for skip in made.skipped]) == ("stopped", 6, [2])
    done = client.run_batch(made.id, on_progress=seen.append)
    assert (done.status, done.answered, done.failed, seen[-1].done, seen[-1].total) == ("completed", 4, 2, 6, 6)
    assert [item.index for item in client.batch_items(made.id, failed=True)] == [2, 3]

    written = client.export_batch(made.id, tmp_path / "out.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [(line["row"], line["target"]) for line in lines] == [
        (r, t) for r in (1, 3, 4) for t in ("a@v1.0.0", "b@base")
    ]
    assert lines[0]["prompt"] == [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "=1+1"}]
    assert (lines[0]["source"], lines[0]["backend"]) == ({"id": "7", "gold": "2"}, "local")
    assert "tokens long" in lines[2]["error"]
    for line in (*lines[:2], *lines[4:]):
        assert line["response"] == client.chat(line["target"], line["prompt"], **GREEDY).text
    assert written.warnings[0] == "2 items failed; the error column says why."


def test_csv_results_are_safe_in_a_spreadsheet(client, cast, tmp_path):
    made = client.new_batch(write_csv(tmp_path / "in.csv", ["prompt", "=note"], ["=1+1", "@x"]), "b", **GREEDY)
    assert client.export_batch(made.id, tmp_path / "out.csv").warnings == ["1 item left out, with no answer yet."]
    client.run_batch(made.id)
    client.export_batch(made.id, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        (result,) = csv.DictReader(file)
    assert (result["prompt"], result["source.=note"], result["version"]) == ("'=1+1", "'@x", "base")


@pytest.mark.parametrize("how", ["cancel", "hang up", "stop", "kill"])
def test_a_batch_that_is_cut_off_loses_no_answer_and_repeats_none(
    client, shared_home, cast, endless_base, tmp_path, how
):
    client.edit_archetype("b", context_length=128)
    client.add_archetype("endless", base=endless_base, quantization="none")
    batch, cancel = (
        client.new_batch(prompts(tmp_path, 3), ["b", "endless"], temperature=0, max_tokens=90_000).id,
        Cancel(),
    )

    def hang_up():
        raise KeyboardInterrupt

    ways = {"cancel": cancel.cancel, "hang up": hang_up, "stop": lambda: client.stop_batch(batch)}
    once = [ways.get(how, lambda: kill_engine(client, shared_home))]

    def interrupt(news):
        # By now b has answered, and the batch cannot end by itself.
        if once and news.message.startswith("Loading endless"):
            with pytest.raises(ConflictError, match="is running"):
                client.run_batch(batch)
            with pytest.raises(ConflictError, match="Stop it first"):
                client.delete_batch(batch)
            once.pop()()

    with contextlib.suppress(KeyboardInterrupt, UnavailableError):
        client.run_batch(batch, cancel=cancel, on_progress=interrupt)
    with Client.connect() as again:
        eventually(lambda: again.batch(batch).status == "stopped")
        kept = replies(again, batch)
        assert [reply is not None for reply in kept] == [True, False] * 3
        again.unload("b")
        again.edit_archetype("endless", context_length=128)
        assert again.run_batch(batch).answered == 6
        assert replies(again, batch)[::2] == kept[::2]
        assert "b" not in [item.archetype for item in again.status().loaded]


def test_a_batch_keeps_the_version_options_and_prompts_that_it_began_with(client, cast, tmp_path):
    client.update_settings(max_tokens=8, temperature=1)
    path = write_csv(tmp_path / "same.csv", ["prompt"], *[["again"]] * 4)
    early, late = (client.new_batch(path, "a", seed=5) for _ in range(2))
    client.run_batch(early.id)
    # Neither the live version, nor the settings, nor the data are now what they were.
    client.rollback("a")
    client.update_settings(max_tokens=2, temperature=0)
    client.remove_dataset(client.dataset(late.dataset))
    client.run_batch(late.id)
    texts = [reply.text for reply in replies(client, early.id)]
    assert [(reply.version, reply.text) for reply in replies(client, late.id)] == [("v1.0.0", t) for t in texts]
    assert len(set(texts)) == 4


def test_an_archetype_that_changed_waits_while_the_others_go_on(client, cast, tmp_path):
    batch, prompt = client.new_batch(prompts(tmp_path, 3), ["b", "a"], **GREEDY).id, client.archetype("b").system_prompt
    client.edit_archetype("b", system_prompt="Something else")
    stopped = client.run_batch(batch)
    assert (stopped.status, stopped.answered) == ("stopped", 3)
    assert "b@base wait, because" in stopped.problems[0]
    client.edit_archetype("b", system_prompt=prompt)
    done = client.run_batch(batch)
    assert (done.status, done.answered, done.problems) == ("completed", 6, [])


def test_a_batch_that_cannot_be_made_says_why_and_leaves_nothing(client, cast, tmp_path):
    path = prompts(tmp_path, 2)
    for targets, options, kind, message in (
        (["a", "nobody"], {}, NotFoundError, "no archetype 'nobody'"),
        (["a", "a@v1.0.0"], {}, InvalidInputError, "named twice"),
        (["a@training"], {}, InvalidInputError, "change at every step"),
        ([], {}, InvalidInputError, "targets"),
        (["a"], {"map": {"prompt": "promt"}}, InvalidInputError, "Did you mean 'prompt'"),
        (["a"], {"max_token": 3}, InvalidInputError, "Did you mean 'max_tokens'"),
    ):
        with pytest.raises(kind, match=message):
            client.new_batch(path, targets, **options)
    assert client.batches() == []
    with pytest.raises(NotFoundError, match="no batch 99999"):
        client.run_batch(99999)


def test_a_fallback_at_the_start_is_named_in_every_reply(client, cast, tmp_path):
    client.update_settings(use_rl_model=False)
    made = client.new_batch(prompts(tmp_path, 1), "a", **GREEDY)
    (reply,) = replies(client, client.run_batch(made.id).id)
    assert (reply.version, "use_rl_model" in reply.fallback, "use_rl_model" in made.warnings[0]) == ("base", True, True)


def test_bases_that_do_not_fit_together_take_turns(driver, tmp_path):
    driver.set(max_loaded_bases=1)
    driver.add("a")
    driver.add("b", make_base(tmp_path / "other", seed=3))
    batches, made = echo_batch(driver, driver.engine.dispatcher, prompts(tmp_path, 3), ["a", "b"], **GREEDY)
    assert batches.run(made.id, OperationContext()).answered == 6
    assert len(driver.activity("evict")) == 1


ASKED = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize(
    ("name", "text", "source"),
    [
        ("lines.txt", "q\n", {}),
        ("open.jsonl", json.dumps({"messages": ASKED, "id": 1}), {"id": 1}),
        ("chat.jsonl", json.dumps({"messages": [*ASKED, {"role": "assistant", "content": "r"}]}), {"reference": "r"}),
        ("pairs.csv", "prompt,chosen,rejected\nq,r,bad", {"reference": "r"}),
        ("scored.csv", "prompt,response,reward\nq,r,-1", {"response": "r", "reward": "-1"}),
    ],
)
def test_every_kind_of_data_gives_its_prompt(driver, tmp_path, name, text, source):
    driver.add("a")
    (tmp_path / name).write_text(text)
    _, made = echo_batch(driver, Echo(), tmp_path / name, ["a"])
    (item,) = driver.engine.store.batches.items(made, BatchItemsQuery())
    assert (item.row, item.prompt, item.source) == (1, ASKED, source)


def test_a_target_that_keeps_failing_is_set_aside_and_a_resume_tries_its_failures_again(driver, tmp_path):
    def refuse_b(target, _):
        if target.name == "b":
            raise UnavailableError("The server is down.")

    driver.add("a")
    driver.add("b")
    echo = Echo(refuse_b, width=1)
    batches, made = echo_batch(driver, echo, prompts(tmp_path, 80), ["a", "b"])
    stopped = batches.run(made.id, OperationContext())
    assert (stopped.status, stopped.answered, stopped.failed) == ("stopped", 80, MOST_FAILURES_IN_A_ROW)
    assert "The server is down." in stopped.problems[0]
    echo.answer, echo.asked = lambda *_: None, 0
    done = batches.run(made.id, OperationContext())
    assert (done.status, done.answered, done.failed, echo.asked) == ("completed", 160, 0, 80)


def test_memory_does_not_grow_with_the_file_and_deleting_leaves_nothing(driver, tmp_path):
    driver.add("a")
    database, peaks = driver.engine.store.database, []
    database.execute("PRAGMA synchronous = OFF")
    for rows in (1000, 2000):
        path = write_csv(tmp_path / "long.csv", ["prompt"], *([f"{n} {'x' * 2000}"] for n in range(rows)))
        dataset, batches = driver.dataset(path), Batches(driver.engine.store, driver.engine.library, Echo())
        driver.engine.library.open(dataset, {}, OperationContext())
        tracemalloc.start()
        done = batches.run(
            batches.add(NewBatch(dataset=dataset, targets=["a"]), OperationContext()).id, OperationContext()
        )
        assert (
            export_batch(
                driver.engine.store.batches, done, BatchExportRequest(), tmp_path / "out", OperationContext()
            ).rows
            == rows
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        batches.remove(done.id)
    # The second file's further prompts alone are 2 MB.
    assert peaks[1] - peaks[0] < 500_000
    assert [database.rows(f"SELECT * FROM {table}") for table in ("batches", "batch_prompts", "batch_replies")] == [
        []
    ] * 3


def test_each_version_answers_a_batch_as_it_was_scored(client, tiny_base, three_adapters, rows_csv):
    client.add_archetype("ada", base=tiny_base, quantization="none", adapter=three_adapters[0])
    client.add_suite("ada", "exact", rows_csv)
    made = client.run_batch(client.new_batch(rows_csv, ["ada@base", "ada"], max_tokens=4).id)
    assert made.names == "ada@base, ada@v1.0.0 (temperature=0)"
    greedy = client.run_batch(client.new_batch(rows_csv, "ada", max_tokens=4, temperature=0).id)
    texts = [[item.reply.text for item in client.batch_items(batch.id)] for batch in (made, greedy)]
    assert texts[0][1::2] == texts[1]
