"""Reads a Word document with lxml, a paragraph at a time: the libraries for DOCX hold all of it in memory."""

import itertools
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from ...common.units import MB, format_bytes
from ..readers.records import MAX_PACKING_RATIO, BadFileError
from .blocks import BOLD_LEVEL, Block, clean, could_be_heading, item_text, one_line, row_text

MAX_XML_BYTES = 256 * MB
_ALWAYS_UNPACKED = 16 * MB
_BODY = re.compile(r"word/document\d*\.xml")
_SAFE = {"resolve_entities": False, "load_dtd": False, "no_network": True}
_SIGNS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_UNSEEN = ("{*}del", "{*}moveFrom", "{*}Fallback", "{*}rt")
"""Deleted and moved text, the copy of a text box that is there for old programs, and phonetic guides."""
_CODE_STYLE = re.compile("source ?code|preformatted|^code")
_CONTENTS_STYLE = re.compile(r"toc (\d|heading)|contents (\d|heading)")
_MOST_BASES = 10


def read_docx(path: Path) -> Iterator[Block]:
    """Yield the blocks of a document's body, with tracked changes accepted, and footnotes where they are cited."""
    try:
        with zipfile.ZipFile(path) as archive:
            if not (body := next(filter(_BODY.fullmatch, archive.namelist()), None)):
                raise BadFileError(
                    "is not a Word document. Save it as .docx or PDF; or, if it is an archive, unpack it."
                )
            for member in archive.infolist():
                limit = min(MAX_XML_BYTES, max(_ALWAYS_UNPACKED, MAX_PACKING_RATIO * member.compress_size))
                if member.filename.endswith(".xml") and member.file_size > limit:
                    raise BadFileError(
                        f"unpacks to over {format_bytes(limit)}, the limit for a document of its size. "
                        "If it is sound, split it or save it as PDF."
                    )
            document = _WordDocument(archive)
            for element in _elements(archive, body, "p", "tr"):
                yield from document.row(element) if _name(element) == "tr" else document.paragraph(element)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError, etree.XMLSyntaxError):
        raise BadFileError("is a damaged or incomplete Word document. Open it in Word, and save it again.") from None


def _elements(archive: zipfile.ZipFile, member: str, *names: str) -> Iterator[Any]:
    """Yield the outermost elements of these names, and free each afterwards."""
    if member not in archive.namelist():
        return
    tags = [f"{{*}}{name}" for name in names]
    with archive.open(member) as file:
        for _, element in etree.iterparse(file, tag=tags, **_SAFE):
            if next(element.iterancestors(*tags), None) is None:
                etree.strip_elements(element, *_UNSEEN, with_tail=False)
                yield element
                element.clear()
                # The one before it stays, to tell whether a row is its table's first.
                while (before := element.getprevious()) is not None and before.getprevious() is not None:
                    del element.getparent()[0]


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _attribute(element: Any, name: str) -> str:
    # Strict and transitional documents have different namespaces.
    return next((str(value) for key, value in element.items() if key.endswith(f"}}{name}")), "")


def _value(element: Any, path: str) -> str | None:
    """Return the `val` of the element at a path below this one: empty if it has none, and None if there is none."""
    found = element.find("{*}" + path.replace("/", "/{*}"))
    return None if found is None else _attribute(found, "val")


def _is_on(value: str | None) -> bool:
    return value not in (None, "0", "false", "off")


def _number(value: str | None, otherwise: int) -> int:
    return int(value) if value and re.fullmatch("[0-9]{1,6}", value) else otherwise


class _WordDocument:
    """Turns paragraphs and rows into blocks, by the document's styles and lists."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        paths = ("name", "basedOn", "pPr/outlineLvl", "pPr/numPr/numId", "pPr/numPr/ilvl")
        self._styles = {
            _attribute(style, "styleId"): {path: _value(style, path) for path in paths}
            for style in _elements(archive, "word/styles.xml", "style")
        }
        self._starts = dict(self._list_starts(archive))
        self._counts = Counter[tuple[str, int]]()
        self._header = ""
        self._above: list[str] = []
        self._notes: dict[tuple[str, str], str] = {}
        for kind in ("footnote", "endnote"):
            notes = _elements(archive, f"word/{kind}s.xml", kind)
            self._notes |= {(f"{kind}Reference", _attribute(note, "id")): self._text(note) for note in notes}

    @staticmethod
    def _list_starts(archive: zipfile.ZipFile) -> Iterator[tuple[tuple[str, int], int]]:
        """Yield the first number of each numbered list, by its id and depth."""
        kinds: dict[str | None, dict[int, int]] = {}
        for element in _elements(archive, "word/numbering.xml", "abstractNum", "num"):
            if _name(element) == "abstractNum":
                kinds[_attribute(element, "abstractNumId")] = {
                    _number(_attribute(level, "ilvl"), 0): _number(_value(level, "start"), 1)
                    for level in element.iter("{*}lvl")
                    if _value(level, "numFmt") not in ("bullet", "none")
                }
                continue
            starts = kinds.get(_value(element, "abstractNumId"), {})
            yield from (((_attribute(element, "numId"), depth), start) for depth, start in starts.items())

    def _setting(self, paragraph: Any, path: str) -> str | None:
        """Return a paragraph's setting, or else that of its style or of the styles that this is based on."""
        found, style = _value(paragraph, path), _value(paragraph, "pPr/pStyle")
        for _ in range(_MOST_BASES):
            if found is not None or style not in self._styles:
                break
            found, style = self._styles[style][path], self._styles[style]["basedOn"]
        return found

    def _text(self, element: Any) -> str:
        texts: list[str] = []
        for part in element.iter("{*}r", "{*}p"):
            if _name(part) == "p":
                texts.append("\n")
            elif not _is_on(_value(part, "rPr/vanish")):
                if _value(part, "rPr/vertAlign") == "superscript" and "".join(texts[-3:])[-1:].isdigit():
                    texts.append("^" * (part.findtext("{*}t") or "")[:1].isdigit())
                texts += map(self._piece, part)
        return clean("".join(texts)).strip("\n")

    def _piece(self, element: Any) -> str:
        name = _name(element)
        if name.endswith("noteReference") and (note := self._notes.pop((name, _attribute(element, "id")), "")):
            return f" ({one_line(note)})"
        return (element.text or "") if name == "t" else _SIGNS.get(name, "")

    def _style_name(self, paragraph: Any) -> str:
        style = _value(paragraph, "pPr/pStyle") or ""
        return (self._styles.get(style, {}).get("name") or style).lower()

    def _level(self, paragraph: Any) -> int | None:
        """Return a heading's level. Word stores its own styles' names in English, whatever it shows."""
        if named := re.fullmatch(r"heading ?(\d)|title", self._style_name(paragraph)):
            return int(named[1] or 0)
        level = _number(self._setting(paragraph, "pPr/outlineLvl"), 9)
        return level + 1 if level < 9 else None

    def paragraph(self, paragraph: Any) -> Iterator[Block]:
        written, style = self._text(paragraph), self._style_name(paragraph)
        text = "\n".join(filter(None, map(one_line, written.split("\n"))))
        if not text or _CONTENTS_STYLE.fullmatch(style):
            return
        runs = (run for run in paragraph.iter("{*}r") if (run.findtext("{*}t") or "").strip())
        if (level := self._level(paragraph)) is not None:
            yield Block("heading", one_line(text), level=level)
        elif _CODE_STYLE.search(style):
            yield Block("code", written)
        elif (listed := self._setting(paragraph, "pPr/numPr/numId")) and listed != "0":
            depth = min(_number(self._setting(paragraph, "pPr/numPr/ilvl"), 0), 8)
            start, count = self._starts.get((listed, depth)), self._counts[listed, depth]
            self._counts[listed, depth] += 1
            for deeper in range(depth + 1, 9):
                del self._counts[listed, deeper]
            yield Block("item", item_text(text, depth, None if start is None else start + count))
        elif could_be_heading(text) and all(_is_on(_value(run, "rPr/b")) for run in runs):
            yield Block("heading", text, level=BOLD_LEVEL)
        else:
            yield Block("paragraph", text)

    def row(self, row: Any) -> Iterator[Block]:
        if row.getprevious() is None or _name(row.getprevious()) != "tr":
            self._header, self._above = "", []
        cells = row.findall("{*}tc") + row.findall("{*}sdt/{*}sdtContent/{*}tc")
        paragraphs = [one for one in row.iter("{*}p") if next(one.iterancestors("{*}p"), None) is None]
        if len(cells) < 2 or any(self._level(one) is not None for one in paragraphs):
            # The table only lays out the page.
            yield from itertools.chain.from_iterable(map(self.paragraph, paragraphs))
            return
        texts: list[str] = []
        for cell in cells:
            is_merged = _value(cell, "tcPr/vMerge") in ("", "continue") and len(texts) < len(self._above)
            texts.append(self._above[len(texts)] if is_merged else self._text(cell))
            texts += [""] * (min(_number(_value(cell, "tcPr/gridSpan"), 1), 64) - 1)
        yield Block("row", row_text(texts), header=self._header)
        self._header, self._above = self._header or row_text(texts), texts
