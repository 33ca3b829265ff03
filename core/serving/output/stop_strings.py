"""Find stop strings and tags in text that arrives in pieces."""

from collections.abc import Sequence


def undecided_from(text: str, mark: str) -> int:
    """Return where the tail of `text` begins that may yet grow into `mark`, or the text's length if none may."""
    place = max(0, len(text) - len(mark) + 1)
    while (place := text.find(mark[0], place)) >= 0:
        if mark.startswith(text[place:]):
            return place
        place += 1
    return len(text)


class StopStrings:
    """Passes text on up to the first stop string, and never a part of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def feed(self, piece: str, final: bool) -> str:
        text = self.held + piece
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.found, cut = True, min(places)
        else:
            cut = len(text) if final else min(undecided_from(text, stop) for stop in self._stops)
        self.held = text[cut:]
        return text[:cut]
