"""Reads HTML with lxml. Nothing that a page names is fetched."""

import re
from collections.abc import Iterator
from typing import Any

from lxml import etree

from ..readers.records import BadFileError
from .blocks import BOLD_LEVEL, Block, clean, could_be_heading, item_text, one_line, row_text

_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_BLOCKS = {
    *_HEADINGS, "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div", "dl",
    "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "li", "main", "ol", "p", "pre",
    "section", "summary", "table", "td", "th", "tr", "ul",
}  # fmt: skip
_UNSEEN = {
    "title", "script", "style", "noscript", "template", "nav", "svg", "iframe", "object", "canvas", "audio", "video",
    "select", "textarea", "dialog", "annotation", "rt", "rp",
}  # fmt: skip
_ROLES = {"navigation", "banner", "contentinfo", "search", "menu", "menubar", "dialog"}
_HIDDEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_ANCHORS = {"headerlink", "hash-link", "mw-editsection", "skip-link", "sr-only", "visually-hidden"}
_MENU = re.compile(r"nav|menu|sidebar|breadcrumb|footer|\btoc\b", re.IGNORECASE)
_PAGE_END = re.compile(r"</(html|body)\s*>", re.IGNORECASE)
_BREAK = "\ue000"
"""Stands for a `<br>` until the source's own line ends have become spaces."""
_WIDEST_SPAN = 50


def read_html(html: str) -> Iterator[Block]:
    """Yield the blocks of a page, without what surrounds its content."""
    root = _parse(html)
    for element in root.xpath("//header | //footer | //aside | //div | //ul | //button"):
        if _is_furniture(element):
            _empty(element)
    mains = [main for main in root.xpath("//main | //*[@role='main']") if _text(main).strip()]
    yield from _Walker().blocks(mains[0] if len(mains) == 1 else root)


def read_fragment(html: str) -> Iterator[Block]:
    """Yield the blocks of HTML that is all content."""
    return _Walker().blocks(_parse(html))


def _parse(html: str) -> Any:
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, no_network=True, huge_tree=True)
    # A browser shows what follows the end of a page, and lxml would drop it.
    root = etree.fromstring(_PAGE_END.sub("", clean(html)).encode() + b"<p>", parser)
    if any(error.level == etree.ErrorLevels.FATAL for error in parser.error_log) or root is None:
        raise BadFileError("has HTML that is damaged or nested too deeply. Print it to PDF from a browser.")
    for element in [element for element in root.iter(etree.Element) if _is_unseen(element)]:
        _empty(element)
    for element in root.iter("br"):
        element.text = _BREAK
    return root


def _empty(element: Any) -> None:
    element.clear(keep_tail=True)
    element.tag = "span"


def _text(element: Any) -> str:
    return str(etree.tostring(element, method="text", encoding="unicode", with_tail=False))


def _is_unseen(element: Any) -> bool:
    if element.tag in _UNSEEN or element.get("role") in _ROLES or _ANCHORS & {*element.get("class", "").split()}:
        return True
    is_hidden = element.get("hidden") is not None or _HIDDEN.search(element.get("style", ""))
    # Some pages hide their body until a script has run.
    return bool(is_hidden) and element.tag not in ("html", "body")


def _is_furniture(element: Any) -> bool:
    """Tell whether an element is a site's header, footer, menu or button."""
    if element.tag == "button":
        # A folding section's heading is often a button.
        return not any(parent.tag in (*_HEADINGS, "dt") for parent in element.iterancestors())
    if element.tag in ("header", "footer", "aside"):
        return not element.xpath("ancestor::article | ancestor::main | ancestor::section | self::header//h1")
    if not _MENU.search(f"{element.get('class', '')} {element.get('id', '')}"):
        return False
    linked = sum(len(one_line(_text(link))) for link in element.iter("a"))
    return element.get("id") == "footer" or linked > len(one_line(_text(element))) / 2


def _number(value: str | None, otherwise: int) -> int:
    return int(value) if value and re.fullmatch(r"[0-9]{1,9}", value) else otherwise


def _holds_data(table: Any) -> bool:
    """Tell a table of data from one that lays out a page."""
    has_layout = table.get("role") == "presentation" or table.xpath(".//table | .//h1 | .//h2 | .//h3 | .//pre")
    return not has_layout and bool(table.xpath(".//tr/*[2]"))


def _cell_text(cell: Any) -> str:
    for inner in cell.iterdescendants(*_BLOCKS):
        inner.text, inner.tail = f" {inner.text or ''}", f" {inner.tail or ''}"
    return _text(cell).replace(_BREAK, " ")


def _rows(table: Any) -> Iterator[Block]:
    """Yield a table's rows. A merged cell counts for each row that it spans."""
    yield from (Block("paragraph", one_line(_cell_text(caption))) for caption in table.iter("caption"))
    header = None
    spanning: dict[int, tuple[str, int]] = {}
    for number, row in enumerate(table.iter("tr")):
        cells = {place: text for place, (text, end) in spanning.items() if number < end}
        place = 0
        for cell in row.iterchildren("td", "th"):
            while place in cells:
                place += 1
            cells[place] = _cell_text(cell)
            spanning[place] = (cells[place], number + min(_number(cell.get("rowspan"), 1), _WIDEST_SPAN))
            place += min(_number(cell.get("colspan"), 1), _WIDEST_SPAN)
        text = row_text(cells.get(place, "") for place in range(max(cells, default=0) + 1))
        yield Block("row", text, header=header or "")
        header = header or text


class _Walker:
    """Walks a tree without recursion, and gathers the text between the edges of block elements."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._lists: list[int | None] = []
        """For each open list, its last number; None for bullets."""
        self._starts_item = False

    def blocks(self, root: Any) -> Iterator[Block]:
        walk = etree.iterwalk(root, events=("start", "end"))
        for event, element in walk:
            tag = element.tag
            if tag in _BLOCKS:
                yield from self._flush()
            if event == "end":
                if tag in ("ul", "ol"):
                    self._lists.pop()
                self._starts_item &= tag != "li"
                self._texts.append("" if element is root else element.tail or "")
            elif (whole := self._whole(element)) is not None:
                yield from whole
                walk.skip_subtree()
            else:
                if tag in ("ul", "ol"):
                    self._lists.append(_number(element.get("start"), 1) - 1 if tag == "ol" else None)
                self._starts_item |= tag == "li"
                self._texts.append(("^" if _is_exponent(element, self._texts) else "") + (element.text or ""))
        yield from self._flush()

    def _whole(self, element: Any) -> Iterator[Block] | None:
        """Return the blocks of an element that is read in one go."""
        if element.tag in _HEADINGS:
            return iter([Block("heading", one_line(_cell_text(element)), level=int(element.tag[1]))])
        if element.tag == "pre":
            return iter([Block("code", _text(element).replace(_BREAK, "\n").strip("\n"))])
        if element.tag == "table" and _holds_data(element):
            return _rows(element)
        if element.tag == "p" and len(element) == 1 and element[0].tag in ("b", "strong") and not self._lists:
            text = one_line(_cell_text(element))
            if text == one_line(_text(element[0])) and could_be_heading(text):
                return iter([Block("heading", text, level=BOLD_LEVEL)])
        return None

    def _flush(self) -> Iterator[Block]:
        text = "\n".join(filter(None, map(one_line, "".join(self._texts).split(_BREAK))))
        self._texts = []
        if text and self._starts_item:
            self._starts_item = False
            number = self._lists[-1] if self._lists else None
            if number is not None:
                number = self._lists[-1] = number + 1
            yield Block("item", item_text(text, max(len(self._lists) - 1, 0), number))
        elif text:
            yield Block("paragraph", text)


def _is_exponent(element: Any, before: list[str]) -> bool:
    """Tell whether a superscript is a number after a number, which would otherwise become one with it."""
    return element.tag == "sup" and "".join(before[-3:])[-1:].isdigit() and _text(element)[:1].isdigit()
