"""Parse a request's body. A field is honoured, or known to change nothing, or refused by name."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from ...common.errors import InvalidInputError, did_you_mean

ANY_VALUE: Any = object()


def refusal(param: str, reason: str) -> InvalidInputError:
    return InvalidInputError(f"{param}: {reason}").about(param)


class _FieldError(ValueError):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(reason)
        self.field = field


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    harmless: ClassVar[Mapping[str, Any]] = {}
    """The protocol's fields that have no effect here, each with the values for which it should have none."""

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key, value in values.items():
            if value is None or key in cls.model_fields:
                continue
            if key not in cls.harmless:
                hint = did_you_mean(key, cls.model_fields) or " Leave it out."
                raise _FieldError(key[:80], f"Greenroom does not know this parameter.{hint}")
            if cls.harmless[key] is not ANY_VALUE and value not in cls.harmless[key]:
                raise _FieldError(key, f"Greenroom cannot honour {value!r:.60}. Leave it out.")
        # In this protocol a null is a field left out.
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            # This parser refuses lone surrogates, which no tokenizer takes, and endless nesting.
            values = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidInputError(f"The body is not valid JSON ({error}). Send one JSON object.") from None
        if not isinstance(values, dict):
            raise InvalidInputError("The body is not a JSON object. Send one, with `model` among its keys.")
        return cls.parse(values)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        cause, place = problem.get("ctx", {}).get("error"), list(problem["loc"])
        place += [cause.field] if isinstance(cause, _FieldError) else []
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place if part != "[key]")
        raise refusal(param.removeprefix("."), str(cause) if cause else f"{problem['msg']}.")
