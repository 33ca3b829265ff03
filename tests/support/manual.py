"""The manual as data: its pages, fenced blocks, tables and headings."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
INDEX = "docs/README.md"
TUTORIAL = "docs/start/tutorial.md"
_FENCE = re.compile(r"^ *```(\w*)([^\n]*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    mark: str
    """What follows the language on the fence: nothing, or `no-run` where it needs another machine or program."""
    code: str

    @property
    def file(self):
        """Return the file that the block stands for, if its first line is a comment with only a path."""
        named = re.match(r"# ([\w/-]+\.(?:py|toml))\n", self.code)
        return named and named[1]

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.mark and not self.file


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return [Block(language, mark.strip(), code) for language, mark, code in _FENCE.findall(text(page))]


def prose(page):
    return _FENCE.sub("", text(page))


def spans(words):
    return re.findall(r"`([^`]+)`", words)


def rows(page, heading):
    """Return the cells of each row, in the tables whose first column has this heading."""
    found = []
    for table in re.findall(rf"^\| {heading} \|.*\n\|[-|]+\n((?:\|.*\n)+)", prose(page), re.MULTILINE):
        found += [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()]
    return found


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"(?<!\[)`[^`]+`", "", prose(page)))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def source_paths(page):
    """Return the repository's paths that a page names, in full, as a module, or after their folder in a table row."""
    found = set(re.findall(r"(?<![\w/.-])(?:core|gui|tests|packaging|resources)/[\w/.-]*[\w/]", text(page)))
    found |= {module.replace(".", "/") + ".py" for module in re.findall(r"-m (tests\.[\w.]+)", text(page))}
    for folder, *cells in rows(page, "Folder"):
        if (folder := folder.strip("`")) in found:
            found |= {folder + span for span in spans(" ".join(cells)) if span.endswith((".py", "/"))}
    return found
