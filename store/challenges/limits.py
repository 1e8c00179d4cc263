"""The resource limits of the models that the site runs and trains for one board."""

from dataclasses import fields, replace
from typing import Annotated

from pydantic import BaseModel, Field

from motionboard.evaluator.inference_cost import Limits
from motionboard.store.settings import Settings
from motionboard.store.tables import Board

_Megabytes = Annotated[int, Field(ge=1000, le=10**7)]
_Count = Annotated[int, Field(ge=1, le=10**7)]


class BoardLimits(BaseModel):
    """A board's own limits. Null means that the site's default applies."""

    seconds_per_window: Annotated[float, Field(gt=0, le=10**5)] | None = None
    memory_mb: _Megabytes | None = None
    device_memory_mb: _Megabytes | None = Field(None, description="By default `memory_mb`")
    thread_count: Annotated[int, Field(ge=1, le=1024)] | None = None
    disk_mb: _Count | None = Field(None, description="For the files that code writes")
    log_kb: Annotated[int, Field(ge=1, le=10**5)] | None = None
    training_minutes: _Count | None = Field(None, description="For training one seed")
    training_budget_minutes: _Count | None = Field(None, description="For each account or team")


_OVERRIDDEN_FIELDS = {field.name for field in fields(Limits)} & BoardLimits.model_fields.keys()


def get_limits(settings: Settings, board: Board, is_code: bool) -> Limits:
    """Return the limits of code or of a checkpoint: those of `board`, or else the site's."""
    overrides = {name: value for name in _OVERRIDDEN_FIELDS if (value := getattr(board, name))}
    return replace(settings.code_limits if is_code else settings.model_limits, **overrides)
