"""The trust levels of entries, which state how much of a result the site produced itself."""

from typing import Literal, get_args

Level = Literal["predictions", "verified", "reproduced", "reference"]
RequiredLevel = Literal["predictions", "verified", "reproduced"]
"""The levels that an entrant's submission can have."""

LEVELS: tuple[Level, ...] = get_args(Level)
"""In ascending order of trust. A filter or a rule admits its level and all higher ones."""


def compute_level(*, verified: bool, reproduced: bool, reference: bool) -> Level:
    if reference:
        return "reference"
    return "reproduced" if reproduced else "verified" if verified else "predictions"


def meets_level(level: Level, min_level: Level) -> bool:
    return LEVELS.index(level) >= LEVELS.index(min_level)
