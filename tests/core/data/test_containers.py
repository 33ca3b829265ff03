"""Encodings, tables without headers, plain text, workbooks, and folders with splits."""

import io
import json
import re
import shlex
import textwrap
import time

import datasets
import pytest
import xlsxwriter

from greenroom.core.client.recipe_file import RecipeFile
from greenroom.core.common.errors import InvalidInputError
from greenroom.core.schema.recipe import Recipe
from tests.support.rows import chat, workbook

POLISH = ("Gdzie jest paczka?", "Przesyłka wyszła w środę. Oczywiście można ją zwrócić w ciągu trzydziestu dni.")
SPOKEN = {
    "cp1250": POLISH,
    "cp1254": ("Kargom nerede?", "Kargonuz çarşamba günü yola çıktı. Teşekkürler"),  # noqa: RUF001
    "cp1257": ("Kur mano siuntinys?", "Siuntinys išsiųstas trečiadienį. Ačiū"),
    "cp1251": ("Здравствуйте где мой заказ", "Он уже отправлен"),
    "shift_jis": ("荷物はどこですか", "水曜日に発送しました。ありがとうございます。"),
}


def as_csv(*rows):
    return "".join(f"{','.join(row)}\n" for row in rows)


@pytest.mark.parametrize("encoding", SPOKEN)
def test_a_legacy_encoding_is_detected(read, encoding):
    assert read(as_csv(("prompt", "response"), SPOKEN[encoding]).encode(encoding), "a.csv")[0] == chat(SPOKEN[encoding])


@pytest.mark.parametrize("count", [25, 250])
def test_the_only_accents_may_be_at_the_end_of_a_long_file(read, count):
    rows = [("prompt", "response"), *[("When?", "It left on Wednesday. " * 500)] * count, *[POLISH] * 5]
    assert read(as_csv(*rows).encode("cp1250"), "a.csv")[0][-1:] == chat(POLISH)


def test_a_given_encoding_makes_another_dataset_and_leaves_the_first(table):
    content = as_csv(("prompt", "response"), POLISH).encode("cp1250")
    wrong, right = table(content, "a.csv", "latin-1"), table(content, "a.csv", "Windows-1250")
    assert wrong.dataset.id != right.dataset.id == table(content, "a.csv").dataset.id
    assert ("Przesy³ka" in str(wrong.report().preview), right.report().preview) == (True, chat(POLISH))
    with pytest.raises(InvalidInputError, match="'rot13' is not a text encoding"):
        table(content, "a.csv", "rot13")


TICKETS = [("Where is my parcel?", "shipping"), ("Refund please", "billing"), ("My parcel is late", "shipping")]
CAPITALS = [("What is the capital of Peru?", "Lima"), ("What is the capital of Chile?", "Santiago")]


@pytest.mark.parametrize("rows", [TICKETS, CAPITALS, [("Is it late?", "question"), ("Is it here?", "question")]])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_the_map_that_the_error_suggests_keeps_a_first_row_of_data(read, rows, swapped, name):
    cells = [row[::-1] if swapped else row for row in rows]
    content = as_csv(*cells) if name == "a.csv" else workbook(A=cells)
    with pytest.raises(InvalidInputError, match="first row looks like data") as refusal:
        read(content, name)
    words = shlex.split(re.search(r"as in (.*)\.$", str(refusal.value))[1])
    assert read(content, name, **dict(word.split("=") for word in words[1::2])) == (chat(*rows), {})


def test_a_map_says_whether_a_doubtful_first_row_is_a_header(read):
    form = as_csv(("What did you ask?", "What was said?"), *CAPITALS)
    assert read(form, "a.csv", prompt="What did you ask?", response="What was said?")[0] == chat(*CAPITALS)
    words = [("cat", "gato"), ("dog", "perro")]
    assert read(as_csv(*words), "a.csv", prompt="column 1", response="column 2")[0] == chat(*words)
    assert read(as_csv(*TICKETS), "a.csv", prompt=TICKETS[0][0], response="shipping")[0] == chat(*TICKETS)


@pytest.mark.parametrize("line", ["What is {} doubled?", "write about topic {}"])
@pytest.mark.parametrize("blanks", [[50], [1], [20, 60, 61], range(10, 100, 10)])
def test_a_list_of_prompts_with_some_blank_lines_is_still_a_list(read, line, blanks):
    content = "".join("\n" * (number in blanks) + line.format(number) + "\n" for number in range(100))
    assert read(content, "a.txt")[0] == [{"text": line.format(number)} for number in range(100)]


def test_wrapped_paragraphs_and_short_blocks_stay_whole(read):
    for blocks in ([textwrap.fill("The mill by the river opened early that year. " * 30)] * 2, ["Q: Why?\nA: So."] * 9):
        assert read("\n\n".join(blocks), "a.txt")[0] == [{"text": block} for block in blocks]


def test_a_merged_cell_counts_for_each_row_that_it_spans(read):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.merge_range("B2:C2", "March tickets")
        sheet.merge_range("B3:B4", "text")
        sheet.merge_range("C3:C4", "label")
        sheet.write_column("B5", ["a", "b", "c", "d"])
        sheet.merge_range("C5:C7", "billing")
    rows, skipped = read(file.getvalue(), "a.xlsx")
    assert (rows, skipped) == (chat(*((text, "billing") for text in "abc")), {4: "the response is empty"})


def test_a_workbook_that_would_fill_the_memory_is_refused_at_once(read):
    rows = [("system", "prompt", "response"), *[("Be kind. " * 3400, "q", "a")] * 20_000]
    content, started = workbook(A=rows), time.process_time()
    with pytest.raises(InvalidInputError, match=r"of text, the limit for a workbook\. Save it as CSV"):
        read(content, "a.xlsx")
    assert time.process_time() - started < 5


def held_out(found):
    return {found.detail(row.position).prompt for row in found.row_metas() if row.held_out}


def test_sheets_with_the_same_columns_are_all_read_and_may_be_splits(table):
    sheets = {name: [("prompt", "response"), (name, "a")] for name in ("January", "Unit test", "Validation")}
    found = table(workbook(**sheets, Notes=[["About"]]), "a.xlsx")
    assert (found.usable, held_out(found)) == (3, {"Validation"})


def test_a_split_column_holds_rows_out_unless_it_holds_all(table):
    assert held_out(table("prompt,response,split\na,x,train\nb,x,test\nc,x,dev\n", "a.csv")) == {"b", "c"}
    assert held_out(table("prompt,response,split\nb,x,test\n", "a.csv")) == set()


@pytest.mark.parametrize(
    ("names", "apart"),
    [
        (["train.csv", "test.csv", "val.csv"], ["test.csv", "val.csv"]),
        (["train_test/bank_train.csv", "train_test/bankDev.csv"], ["train_test/bankDev.csv"]),
        (["data.csv", "blood-test.csv", "validation/0.csv"], ["validation/0.csv"]),
        (["test.csv", "dev.csv"], []),
    ],
)
def test_a_folders_splits_are_kept_apart(client, tmp_path, names, apart):
    for name in names:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(f"prompt,response\n{name},a\n")
    assert {row.prompt for row in client.data_rows(tmp_path / "data").rows if row.held_out} == set(apart)


def test_a_saved_dataset_dict_has_its_listed_rows_class_names_and_splits(client, tmp_path):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    splits = {"train": {"text": ["a", "b"], "label": [0, 1]}, "test": {"text": ["c", "d"], "label": [1, -1]}}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(rows, features) for name, rows in splits.items()})
    saved.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    for name, rows in saved.items():
        rows.to_parquet(tmp_path / "hub" / "data" / f"{name}-00000-of-00001.parquet")
    expected = {("a", "no", False), ("b", "yes", False), ("c", "yes", True)}
    client.export_data(tmp_path / "saved", tmp_path / "export.jsonl")
    for source in (tmp_path / "saved", tmp_path / "hub", f"hf:{tmp_path / 'hub'}", tmp_path / "export.jsonl"):
        rows = client.data_rows(source, state="usable").rows
        assert (len(rows), {(row.prompt, row.reply, row.held_out) for row in rows}) == (3, expected)


def test_an_edited_row_stays_held_out(client, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response,split\na,x,train\nb,,test\n")
    edited = client.edit_data(tmp_path / "a.csv", replace={1: chat(("b", "y"))[0]})
    assert (client.inspect_data(edited).held_out_rows, client.data_row(edited, 1).held_out) == (1, True)


def test_what_is_true_of_many_files_is_said_once(client, tmp_path):
    (tmp_path / "notes").mkdir()
    for number in range(38):
        (tmp_path / "notes" / f"{number}.txt").write_text(f"Note {number}\n")
    assert client.inspect_data(tmp_path / "notes").warnings == ["38 files: Each line is a row."]


def test_logged_calls_are_imported_as_trajectories(client, tmp_path):
    def logged(trajectory, said, *talk):
        messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(talk)]
        return {
            "trajectoryId": trajectory,
            "agentId": "a",
            "request": {"messages": messages},
            "response": {"text": said},
        }

    calls = [
        logged("native-1", "hi", "hello"),
        logged("native-2", "no", "ok?"),
        logged("native-1", "ciao", "hello", "hi", "bye"),
    ]
    (tmp_path / "native.jsonl").write_text("\n".join(map(json.dumps, calls)))
    assert client.import_trajectories(tmp_path / "native.jsonl").imported == 2
    first = client.trajectory("native-1")
    assert [call.response for step in first.steps for call in step.llm_calls] == ["hi", "ciao"]
    assert first.messages == [message for row in chat(("hello", "hi"), ("bye", "ciao")) for message in row["messages"]]
    assert client.import_trajectories(tmp_path / "native.jsonl").duplicates == 2


def test_colour_codes_do_not_make_a_small_file_binary(read):
    assert read("text,label\n\x1b[32mok\x1b[0m,a\n", "a.csv")[0] == chat(("\x1b[32mok\x1b[0m", "a"))


def test_a_recipe_is_read_as_it_is_pasted(tmp_path):
    pasted = '```toml\rmethod\xa0=\xa0"DPO."  # it\'s new\r[map]\rprompt = ["a\xa0b", "c"]\r```\r'
    (tmp_path / "a.toml").write_bytes(pasted.encode("utf-16"))
    saved = RecipeFile.read(tmp_path / "a.toml")
    assert (Recipe.parse(saved.keys).method, saved.map) == ("dpo", {"prompt": "a\xa0b + c"})


def test_reading_a_folder_again_in_another_encoding_leaves_its_unicode_files(client, tmp_path):
    (tmp_path / "mixed").mkdir()
    for encoding in ("cp850", "utf-8"):
        (tmp_path / "mixed" / f"{encoding}.csv").write_text("prompt,response\nGröße,süß\n", encoding=encoding)
    again = client.add_dataset(client.add_dataset(tmp_path / "mixed"), encoding="cp850")
    assert client.inspect_data(again).preview == chat(("Größe", "süß")) * 2
