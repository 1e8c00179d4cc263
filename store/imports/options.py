"""The options of an import, which are those of `motionboard import`."""

from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from motionboard.evaluator.benchmark import NAME_PATTERN
from motionboard.evaluator.dataset_import import CUSTOM, describe_sources

MAX_DESCRIPTION_LENGTH = 1_000_000


def _split_lines(value: object) -> object:
    if isinstance(value, str):
        return [line.strip() for line in value.splitlines() if line.strip()]
    return value


_Pattern = Annotated[str, Field(max_length=500, pattern=r"^\P{C}+$")]


class ImportOptions(BaseModel):
    dataset: str = Field(description="A preset of `motionboard import`, or `custom`")
    name: str = Field(description="The name of the new benchmark")
    sealed: bool | None = Field(default=None, description="By default true, unless `official`")
    official: bool = Field(default=False, description="It is the real, whole dataset")
    private: Annotated[list[_Pattern], BeforeValidator(_split_lines)] = Field(
        default=[], max_length=1000, description="Patterns of the private test recordings"
    )
    description: str | None = Field(
        default=None,
        max_length=MAX_DESCRIPTION_LENGTH,
        description="For `custom`: the TOML text, which replaces a TOML file among the files",
    )
    preview: bool = Field(
        default=False,
        description="For `custom`: only propose a description and read one recording, as a draft",
    )
    recording: _Pattern | None = Field(default=None, description="The recording to preview")

    @field_validator("dataset")
    @classmethod
    def _validate_dataset(cls, dataset: str) -> str:
        if dataset not in (names := describe_sources()):
            raise ValueError(f"{dataset!r} is not one of {', '.join(names)}")
        return dataset

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not NAME_PATTERN.fullmatch(name):
            raise ValueError("must be up to 64 letters, digits, - and _, the first not - or _")
        return name

    @field_validator("description")
    @classmethod
    def _normalize_newlines(cls, text: str | None) -> str | None:
        return text and text.encode(errors="replace").decode().replace("\r\n", "\n")

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.dataset == CUSTOM and self.official:
            raise ValueError("custom data is the host's own, so it cannot be official")
        if self.dataset != CUSTOM and (self.description or self.preview):
            raise ValueError(f"description and preview are for custom, not for {self.dataset}")
        return self
