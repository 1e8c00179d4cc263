"""Validation of the text that users enter, shared by every interface."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from motionboard.evaluator.seeds import MAX_SEEDS
from motionboard.store.errors import InvalidInput


def _validate_text(value: str) -> str:
    text = "\n".join(value.splitlines()).strip()
    if any(unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t" for c in text):
        raise ValueError("must not contain control characters")
    return text


def _validate_name(value: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(_validate_text(value).split()))
    if not any(unicodedata.category(c)[0] in "LNPS" for c in name):
        raise ValueError("must not be blank")
    return name


def _validate_link(value: str) -> str:
    link = _validate_text(value)
    parts = urlsplit(link)
    if link and (parts.scheme not in ("http", "https") or not parts.hostname or link.split()[1:]):
        raise ValueError("must be a link that starts with https:// or http://, with no spaces")
    return link


def _normalize_line_breaks(value: object) -> object:
    """Replace CR LF, which a browser sends for a line break that it counts as one character."""
    return value.replace("\r\n", "\n") if isinstance(value, str) else value


Description = Annotated[
    str,
    Field(max_length=4000),
    BeforeValidator(_normalize_line_breaks),
    AfterValidator(_validate_text),
]
Markdown = Annotated[str, Field(max_length=20_000), AfterValidator(_validate_text)]
Title = Annotated[
    str,
    Field(max_length=100),
    AfterValidator(lambda title: title.strip() and _validate_name(title)),
]
Link = Annotated[str, Field(max_length=500), AfterValidator(_validate_link)]


class Details(BaseModel):
    # A misspelt `private` must not publish a result.
    model_config = ConfigDict(extra="forbid")

    method: Annotated[str, Field(max_length=100), AfterValidator(_validate_name)]
    description: Description = ""
    paper_url: Link = ""
    code_url: Link = ""
    private: bool = False
    anonymous: bool = False
    seeds: bool = Field(default=False, description="Whether each file is one seed of the method")
    code: bool = Field(
        default=False,
        description="Declares a code package, so that the permission is checked before the upload. "
        "A package is also recognised without it.",
    )
    reproduce: bool = Field(default=False, description="Whether the site trains the package's code")
    seed_count: int = Field(default=1, ge=1, le=MAX_SEEDS, description="The seeds to `reproduce`")

    @field_validator("reproduce")
    @classmethod
    def _validate_reproduce(cls, reproduce: bool, info: ValidationInfo) -> bool:
        if reproduce and info.data.get("seeds"):
            raise ValueError("takes one package, not `seeds`. Set `seed_count` for several seeds")
        return reproduce

    @field_validator("seed_count")
    @classmethod
    def _validate_seed_count(cls, seed_count: int, info: ValidationInfo) -> int:
        if seed_count > 1 and info.data.get("reproduce") is False:
            raise ValueError(
                "needs `reproduce`. To upload the results of several seeds, use `seeds`"
            )
        return seed_count


class Edits(BaseModel):
    """Changes to a submission. Omitted fields are unchanged."""

    model_config = ConfigDict(extra="forbid")

    description: Description | None = None
    paper_url: Link | None = None
    code_url: Link | None = None


class Licence(BaseModel):
    """A benchmark's licence terms and attribution, as written by its host."""

    text: Description


class TeamName(BaseModel):
    name: Annotated[str, Field(max_length=60), AfterValidator(_validate_name)]


class Reason(BaseModel):
    reason: Annotated[str, Field(max_length=500), AfterValidator(_validate_name)]


def parse_model[Model: BaseModel](model: type[Model], fields: Mapping[str, object]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise InvalidInput(format_validation_errors(error.errors())) from None


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    return " ".join(
        f"{['body', *(part for part in error['loc'] if isinstance(part, str))][-1]}: "
        f"{error['msg'].removeprefix('Value error, ')}."
        for error in errors
    )


def replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)
