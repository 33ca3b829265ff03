"""The two kinds of model: what the engine reports, and what users ask for."""

import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from .errors import InvalidInputError, describe_problems, did_you_mean

RowId = Annotated[int, Field(ge=0, lt=2**63)]


def lowered(value: Any) -> Any:
    """Before a choice among words is validated, so that it may be written in any case or width."""
    return unicodedata.normalize("NFKC", value).strip().removesuffix(".").lower() if isinstance(value, str) else value


class Record(BaseModel):
    """Reported by the engine. Unknown keys are ignored, so an older client reads a newer engine."""

    # Deferred, so that a command pays only for the types that it uses.
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class Input(Record):
    """Written by a user. An unknown key is a mistake, never ignored."""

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
