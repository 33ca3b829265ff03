"""Pydantic base classes: `Record` for what the engine reports, and `Input` for what users send."""

import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from .errors import InvalidInputError, describe_problems, did_you_mean

RowId = Annotated[int, Field(ge=0, lt=2**63)]


def lowered(value: Any) -> Any:
    """Normalize a word's case, width and spacing before it is validated against a `Literal`."""
    return unicodedata.normalize("NFKC", value).strip().removesuffix(".").lower() if isinstance(value, str) else value


class Record(BaseModel):
    """A model that the engine reports. Unknown keys are ignored, so an older client reads a newer engine."""

    # Deferred, so that a command pays only for the types that it uses.
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class Input(Record):
    """A model that a user writes. Unknown keys are refused."""

    # The length limit also makes pydantic refuse lone surrogates, which could not be stored.
    model_config = ConfigDict(allow_inf_nan=False, str_max_length=50_000_000)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            known = cls.model_fields
            for key in values:
                if key not in known:
                    hint = did_you_mean(str(key), known) or f" Known keys: {', '.join(known)}."
                    raise InvalidInputError(f"Unknown key '{key}'.{hint}")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate, raising `InvalidInputError` in place of pydantic's error."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InvalidInputError(describe_problems(error.errors())) from None


def form_field(default: Any, title: str, description: str, **limits: Any) -> Any:
    """Return a `Field` with the label and the help text that the window's forms show."""
    return Field(default=default, title=title, description=description, **limits)
