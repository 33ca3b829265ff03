"""The welcome page, which adds starter archetypes on a model of the user's choice."""

from functools import partial

from PySide6.QtWidgets import QButtonGroup, QRadioButton

from greenroom.core.client import Archetype, Catalogue, Pack
from greenroom.core.schema.models import Quantization

from ..context import Context
from ..observe import watch
from ..theme import GAP, MARGIN, PAD, TIGHT
from ..widgets.basics import Button, Glyph, Label, logo
from ..widgets.layout import card, centered, clear, column, frame, row, scrolling
from ..widgets.model_picker import availability
from ..widgets.notices import Notice
from ..wording import QUANTIZATIONS, joined, model_name
from .page import Page

STARTER_PACK = "everyday"
STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PITCH = (
    "Greenroom runs specialised language models, called archetypes, on {}. "
    "Chat with them, train them on your own data, and see whether a new version beats the live one."
)


class WelcomePage(Page):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._starters, self._models = row(gap=GAP), row(gap=GAP)
        self._group = QButtonGroup(self)
        self._offers: list[tuple[str, Quantization]] = []
        self._add = Button("Add the archetypes and chat", self._add_archetypes, icon="chat-circle-text", kind="primary")
        self._notice = Notice()
        later = "A model that is not here yet is downloaded with your first message. You can change it later."
        body = column(
            row(logo(52), None),
            column(
                Label("Welcome to Greenroom", "title"),
                Label(_PITCH.format(context.bridge.machine), tone="muted", wrap=True),
            ),
            column(Label("Starter archetypes", "heading"), self._starters),
            column(Label("Their base model", "heading"), self._models, Label(later, "small", wrap=True)),
            self._notice,
            row(self._add, Button("Create my own", lambda: context.go("Archetypes", "")), None),
            gap=MARGIN + TIGHT,
        )
        self.setLayout(column(scrolling(column(None, centered(body, 720), None, margin=MARGIN))))
        watch(self, self._draw, context.store.packs, context.store.catalogue)

    def _pack(self) -> Pack | None:
        return next((pack for pack in self.context.store.packs.value if pack.name == STARTER_PACK), None)

    def _draw(self) -> None:
        pack, catalogue = self._pack(), self.context.store.catalogue.value
        self._add.setEnabled(bool(pack and catalogue))
        if not (pack and catalogue):
            return
        clear(self._starters)
        for place, persona in enumerate(pack.archetypes):
            name = row(Glyph("dot", place), (Label(persona.name, "strong"), 1), gap=TIGHT)
            self._starters.addWidget(card(name, Label(persona.description, "small", wrap=True), None, gap=TIGHT), 1)
        self._draw_models(catalogue)

    def _draw_models(self, catalogue: Catalogue) -> None:
        advice, chosen = catalogue.suggestion, max(self._group.checkedId(), 0)
        quick = "Tiny and quick on any machine. Enough to try everything, though not to converse well."
        offers = {
            STARTER_MODEL: ("Quick start", catalogue.default_quantization, quick),
            advice.model: (f"Suggested for {self.context.bridge.machine}", advice.quantization, advice.reason),
        }
        listed = {model.model: model for model in catalogue.models}
        for button in self._group.buttons():
            self._group.removeButton(button)
        clear(self._models)
        self._offers = []
        for place, (model, (title, quantization, reason)) in enumerate(offers.items()):
            option = QRadioButton(title)
            self._group.addButton(option, place)
            option.setChecked(place == min(chosen, len(offers) - 1))
            facts = joined(QUANTIZATIONS[quantization], availability(listed[model]) if model in listed else None)
            lines = (Label(model_name(model)), Label(facts, "small", "accent"), Label(reason, "small", wrap=True))
            words = column(*lines, gap=TIGHT, margin=(24, 0, 0, 0))
            self._models.addWidget(frame(column(option, words, None, gap=TIGHT, margin=PAD), "card"), 1)
            self._offers.append((model, quantization))

    def _add_archetypes(self) -> None:
        pack, store = self._pack(), self.context.store
        base, quantization = self._offers[self._group.checkedId()]
        personas = pack.archetypes if pack else []
        model = {"base": base, "quantization": quantization}
        new = [persona.model_dump() | model for persona in personas if not store.archetype(persona.name)]

        def added(archetypes: list[Archetype]) -> None:
            store.keep_archetypes(archetypes)
            self.context.go("Chat", personas[0].name)

        self._add.setEnabled(False)
        bridge, enable = self.context.bridge, partial(self._add.setEnabled, True)
        bridge.call(lambda c: c.add_archetypes(new) if new else [], added, self._notice.error, always=enable)
