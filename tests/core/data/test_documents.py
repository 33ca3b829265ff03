"""Reading each format of document, and cutting passages."""

import json
import zipfile

import psutil
import pytest
from markdown_it import MarkdownIt

from greenroom.core.common.errors import CancelledError, InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.data.documents import pdf
from greenroom.core.data.documents.passages import MOST_TOKENS, count_tokens
from greenroom.core.data.documents.reading import write_passages
from greenroom.core.data.readers.records import SourceFile
from tests.support.documents import Text, lines, paragraph, run, word_table, write_docx, write_pdf
from tests.support.manual import ROOT

LONG = " ".join(["The parcel leaves our store on the day that you order it."] * 4)
WRAPPED = LONG.replace("you order", "you\norder")
RATES = [["Zone", "Rate", "Days"], ["Home", "4.50", "2"], ["Abroad", "", "9"]]
GUIDE = f"""# Shop

## Post

{LONG}

- Pack it.
- Send it.

| Zone | Rate | Days |
|---|---|---|
| Home | 4.50 | 2 |
| Abroad | | 9 |

## Returns

{LONG}

1. Ask us.
2. Wait.

```
if late:
    refund()
```
"""


@pytest.fixture
def cut(tmp_path):
    """The passages of a file, or of a text under a name."""

    def cut(source, name="a.md", task=None):
        if isinstance(source, str):
            (tmp_path / name).write_bytes(source.encode())
            source = tmp_path / name
        write_passages([SourceFile(source.name, source)], {}, tmp_path / "out", task or OperationContext())
        return [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]

    return cut


@pytest.fixture
def text_of(cut):
    return lambda *arguments: "\n\n".join(row["text"] for row in cut(*arguments))


def grid(rows, y):
    return [
        Text(cell, y + 18 * down, 72 + 100 * across)
        for down, row in enumerate(rows)
        for across, cell in enumerate(row)
        if cell
    ]


def test_the_same_guide_gives_the_same_passages_in_every_format(cut, tmp_path):
    word = [paragraph("Shop", "berschrift1"), paragraph("Post", "berschrift2"), paragraph(LONG)]
    word += [paragraph("Pack it.", listed=1), paragraph("Send it.", listed=1), word_table(RATES)]
    word += [paragraph("Returns", "Own"), paragraph(LONG), paragraph("Ask us.", listed=2), paragraph("Wait.", listed=2)]
    word += [paragraph("if late:\n    refund()", "Code")]
    first = [Text("Shop", 90, size=20), Text("Post", 120, size=14), *lines(WRAPPED, 140)]
    first += [*lines("• Pack it.\n• Send it.", 210), *grid(RATES, 250)]
    second = [Text("Returns", 120, size=14), *lines(WRAPPED, 140), *lines("1. Ask us.\n2. Wait.", 210)]
    second += [Text("if late:", 250, font="mono"), Text("refund()", 262, 96, font="mono")]
    printed = cut(write_pdf(tmp_path / "a.pdf", [first, second]))
    html = MarkdownIt().enable("table").render(GUIDE)
    for rows in (cut(GUIDE), cut(html, "a.html"), cut(write_docx(tmp_path / "a.docx", "".join(word))), printed):
        assert [row["heading"] for row in rows] == ["Shop > Post", "Shop > Returns"]
        assert [row["text"] for row in rows] == [
            f"Shop > Post\n\n{LONG}\n\n- Pack it.\n- Send it.\n\nZone | Rate | Days\nHome | 4.50 | 2\nAbroad |  | 9",
            f"Shop > Returns\n\n{LONG}\n\n1. Ask us.\n2. Wait.\n\nif late:\n    refund()",
        ]
    assert [row["page"] for row in printed] == [1, 2]


@pytest.mark.parametrize("unit", ["Order {} left today. ", "第{}号订单今天已经发出。", "word{} ", "x{}"])
def test_a_long_paragraph_is_cut_at_its_best_gaps_and_loses_nothing(cut, unit):
    whole = "".join(unit.format(number) for number in range(1, 400))
    rows = cut(f"# Orders\n\n{whole}")
    assert len(rows) > 3 and all(count_tokens(row["text"]) <= MOST_TOKENS for row in rows)
    bodies = [row["text"].removeprefix("Orders\n\n") for row in rows]
    assert "".join("".join(bodies).split()) == "".join(whole.split())
    assert unit == "x{}" or all(body.startswith(unit.partition("{")[0]) for body in bodies)


def test_a_cut_table_repeats_its_header_and_a_list_stays_with_its_lead_in(cut):
    rows = cut("| Item | Price |\n|---|---|\n" + "".join(f"| Part {n} | {n} euros |\n" for n in range(1200)))
    assert all(row["text"].startswith("Item | Price\nPart ") for row in rows)
    assert sum(row["text"].count("euros") for row in rows) == 1200
    items = "\n".join(f"- Step {n} of the many that there are." for n in range(12))
    assert [row["text"] for row in cut(f"{LONG * 4}\n\nDo these:\n\n{items}")] == [LONG * 4, f"Do these:\n\n{items}"]


def test_tiny_and_empty_sections_join_a_neighbour(cut):
    rows = cut(f"# Shop\n\nWelcome.\n\n## Post\n\n{LONG}\n\n## To come\n\n## Returns\n\n{LONG}")
    assert [(row["heading"], row["text"]) for row in rows] == [
        ("Shop > Post", f"Shop\n\nWelcome.\n\nShop > Post\n\n{LONG}\n\nTo come"),
        ("Shop > Returns", f"Shop > Returns\n\n{LONG}"),
    ]
    with pytest.raises(InvalidInputError, match="a.md has no text"):
        cut("# Only a heading")


def test_markdown_loses_its_markup_and_nothing_else(text_of):
    page = (
        "\ufeff---\r\ntitle: Hidden\r\n---\r\n# Use {#use}\r\n\r\n<!-- note -->\r\n\r\n"
        "See [the **guide**](http://a/b), [this][r] ![logo](l.png)~~not~~ and\0 \x1b[32mList<String>.[^1]\r\n\r\n"
        "[r]: file:///notes\r\n\r\n[^1]: Java\r\n"
    )
    assert text_of(page) == "Use\n\nSee the guide, this and List<String>.[^1]\n\n[^1]: Java"


def test_long_markdown_is_read_as_if_in_one_piece(cut):
    page = "[Far][end].\n\n" + ("# Part\n\n```\n" + "# comment\n\n" * 170 + "```\n\n") * 5 + "[end]: target"
    whole = cut(MarkdownIt().render(page), "a.html")
    assert [row["text"] for row in cut(page)] == [row["text"] for row in whole]


def test_html_loses_what_surrounds_its_content(text_of):
    page = """<html><head><title>Tab</title><style>p {}</style><script>alert(1)</script></head><body>
        <header>Site</header><nav>Home</nav><div class="side-menu"><a href="/">Prices</a></div>
        <h1>Fish &amp; chips<a class="headerlink">¶</a></h1><p hidden>No</p><p style="display: none">No
        <div class="menu">Cod, 10<sup>3</sup>
        g<br>Hake</div><iframe src="other.html">No</iframe><p><b>Sizes</b></p>
        <table><tr><th>Fish<th>Size<tr><td rowspan=2>Cod<td><p>Small<p>or tiny<tr><td>Large</table>
        <footer>Legal</footer>"""
    assert text_of(page, "a.html") == (
        "Fish & chips\n\nCod, 10^3 g\nHake\n\nFish & chips > Sizes\n\nFish | Size\nCod | Small or tiny\nCod | Large"
    )
    assert text_of("<div>Banner</div><main><p>Inside.</main>", "a.html") == "Inside."
    assert text_of("<body>One.</body></html><p>Two.", "a.html") == "One.\n\nTwo."


@pytest.mark.parametrize(("name", "opening"), [("a.html", "<div>"), ("a.md", "- ")])
def test_deep_nesting_is_read_whole_or_refused(text_of, name, opening):
    assert text_of(f"Start\n\n{opening * 15}End", name).endswith("End")
    with pytest.raises(InvalidInputError, match="nested too deeply"):
        text_of(f"Start\n\n{opening * 3000}End", name)


def test_plain_text_has_headings_and_is_unwrapped(text_of):
    wrapped = "This line was broken by an editor that wraps at a fixed\nwidth.\nA new line."
    assert text_of(f"Shop\n====\n\n## Post\n\n{wrapped}", "a.txt") == "Shop > Post\n\n" + wrapped.replace("\nw", " w")


def test_word_changes_are_accepted_and_footnotes_kept(text_of, tmp_path):
    changed = f"<w:del>{run('old')}</w:del><w:ins>{run('new')}</w:ins>{run('secret', '<w:vanish/>')}"
    cited = '<w:r><w:footnoteReference w:id="2"/></w:r>'
    body = paragraph("Post 1", "Verzeichnis1") + f"<w:p>{run('Prices', '<w:b/>')}</w:p>"
    body += f"<w:sdt><w:sdtContent><w:p>{run('The ')}{changed}{run(' price')}{cited}</w:p></w:sdtContent></w:sdt>"
    path = write_docx(tmp_path / "a.docx", body, f'<w:footnote w:id="2">{paragraph("With tax.")}</w:footnote>')
    assert text_of(path) == "Prices\n\nThe new price (With tax.)"


def test_a_document_cannot_include_another_file(text_of, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    doctype = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{(tmp_path / "private.txt").as_uri()}">]>'
    body = f"<w:p>{run('Public')}<w:r><w:t>&e;</w:t></w:r></w:p>"
    assert text_of(write_docx(tmp_path / "a.docx", body, doctype=doctype)) == "Public"
    assert "private" not in text_of(f"{doctype}<p>Public &e;", "a.xhtml")


def test_bombs_and_damaged_files_are_refused_with_their_cause(cut, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.docx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * 17 * 2**20)
    with pytest.raises(InvalidInputError, match="bomb.docx unpacks to over 16"):
        cut(tmp_path / "bomb.docx")
    for name, cause in {"a.docx": "damaged", "a.pdf": "damaged", "a.rtf": "Save it as PDF"}.items():
        with pytest.raises(InvalidInputError, match=cause):
            cut("Not what its name says.", name)


def test_a_document_that_fails_midway_leaves_no_rows(tmp_path):
    broken = write_docx(tmp_path / "a.docx", paragraph(LONG) * 200 + "<w:p>")
    (tmp_path / "b.md").write_text("Sound.")
    files = [SourceFile(path.name, path) for path in (broken, tmp_path / "b.md")]
    (warning,) = write_passages(files, {}, tmp_path / "out", OperationContext())
    assert warning.startswith("a.docx is a damaged")
    assert json.loads((tmp_path / "out").read_text())["text"] == "Sound."


def test_a_pdf_loses_its_margins_and_sentences_run_over_pages(cut, tmp_path):
    bodies = [
        "Our ﬁrst rule is that each parcel gets its own documen-\ntation and a well-\nknown carrier, and that it",
        "arrives whole. That is well-known and it goes without saying",
        "for letters too.",
    ]
    slanted = b"BT /plain 40 Tf .7 .7 -.7 .7 200 300 Tm (DRAFT) Tj ET"
    pages = [
        [Text("Shop manual", 40), *lines(body, 600), slanted, Text(f"Revised 2024, sheet {number}", 760)]
        for number, body in enumerate(bodies, start=7)
    ]
    assert [row["text"] for row in cut(write_pdf(tmp_path / "a.pdf", pages))] == [
        "Our first rule is that each parcel gets its own documentation and a well-known carrier, and that it "
        "arrives whole. That is well-known and it goes without saying for letters too."
    ]


def test_a_pdfs_outline_gives_headings_and_its_contents_page_is_dropped(cut, tmp_path):
    contents = lines("Contents\nPost . . . . . . . . 2\nReturns . . . . . . . . 3", 100)
    pages = [contents, lines(f"Post\n{WRAPPED}", 100), lines(f"2 Returns\n{WRAPPED}", 100)]
    rows = cut(write_pdf(tmp_path / "a.pdf", pages, [("Post", 2), ("Returns", 3)]))
    assert [(row["page"], row["text"]) for row in rows] == [(2, f"Post\n\n{LONG}"), (3, f"2 Returns\n\n{LONG}")]


def test_pages_without_headings_keep_their_numbers_and_their_first_lines(cut, tmp_path):
    pages = [lines(f"Shelf {n} holds box {n}.\n{WRAPPED}", 72) for n in range(1, 61)]
    rows = cut(write_pdf(tmp_path / "a.pdf", pages))
    assert [(row["page"], row["text"].split(".")[0]) for row in rows] == [
        (n, f"Shelf {n} holds box {n}") for n in range(1, 61)
    ]


def test_a_pdf_is_read_by_columns_whatever_is_drawn_last(text_of, tmp_path):
    left = [Text("Left top.", 100), Text("Left bottom, which runs on into the other column and", 300)]
    right = [Text("ends there.", 80, 330), *lines("Ann Lee\nHigh Street", 330, x=330)]
    page = [*left, *right, Text("Left middle.", 200), Text("file:///page.html", 775, size=8)]
    assert text_of(write_pdf(tmp_path / "a.pdf", [page])).split("\n\n") == [
        "Left top.",
        "Left middle.",
        "Left bottom, which runs on into the other column and ends there.",
        "Ann Lee\nHigh Street",
    ]


def test_a_pdfs_table_goes_on_overleaf(text_of, tmp_path):
    pages = [
        grid([["Zone", "Note"], ["Home", "Sent by"]], 600),
        grid([["Zone", "Note"], ["", "van"], ["Far", "Air"]], 200),
    ]
    assert text_of(write_pdf(tmp_path / "a.pdf", pages)) == "Zone | Note\nHome | Sent by van\nFar | Air"


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("MAX_PAGES", "has 3 pages"), ("MAX_MEMORY_BYTES", "of memory"), ("MAX_PAGE_SECONDS", "seconds")],
)
def test_a_pdf_over_a_limit_is_refused_and_its_reader_ended(cut, tmp_path, monkeypatch, limit, cause):
    monkeypatch.setattr(pdf, limit, 0)
    before = psutil.Process().children()
    with pytest.raises(InvalidInputError, match=cause):
        cut(write_pdf(tmp_path / "a.pdf", [lines(WRAPPED, 100) * 100] * 3))
    assert psutil.Process().children() == before


def test_reading_a_pdf_can_be_cancelled(cut, tmp_path):
    task = OperationContext(lambda progress: "page" in progress.message and task.stop.set())
    with pytest.raises(CancelledError):
        cut(write_pdf(tmp_path / "a.pdf", [lines(WRAPPED, 100)] * 200), task=task)


@pytest.mark.real_model
def test_the_token_estimate_is_near_a_real_tokenizers():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    chinese = "包裹会在您下单的当天从仓库发出。如果商品在运输途中损坏、请在三十天内联系客服申请退款。"
    files = ("LICENSE", "docs/guides/training.md", "core/inference/scheduler.py")
    for text in (chinese, *((ROOT / name).read_text(encoding="utf-8") for name in files)):
        assert count_tokens(text) == pytest.approx(len(tokenizer.encode(text).ids), rel=0.2)
