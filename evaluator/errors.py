"""Errors that a user can act on. Every interface shows their message and no traceback."""

from collections.abc import Iterable
from typing import Self

WINDOW_COUNT_ADVICE = (
    "The number of windows is wrong: predict every window of the split that is scored (test, "
    "unless you pass --split validation), and check that the data loader keeps its last batch. A "
    "sealed benchmark has other windows than the papers' loaders, so use its own inputs"
)
SEEDS_ADVICE = "If they are seeds of one method, use --seeds, seeds=True or the form's seed option"


class MotionboardError(Exception):
    """An error whose message is written for the user."""

    def __init__(self, *args: object, field_name: str | None = None) -> None:
        """`field_name` is the form field beside which a page shows the message."""
        super().__init__(*args)
        self.field_name = field_name


class InvalidInput(MotionboardError):
    """A field has an invalid value."""


class NotFound(MotionboardError):
    """The resource does not exist, or the caller is not allowed to know that it does."""


class DamagedBenchmark(MotionboardError):
    """A file of the benchmark `name` is missing or has changed. No submission is at fault."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return (
            f"The benchmark {self.name} is damaged: {self.problem}. Its host must restore "
            f"benchmarks/{self.name} from a backup, or delete it and import the same data again."
        )


class Refusal(MotionboardError):
    """An input file failed validation."""

    @classmethod
    def from_mismatch(cls, problem: str, *, expected: str, fix: str) -> Self:
        return cls(f"{problem}. Expected {expected}. {fix}.")


def format_alternatives(items: Iterable[object]) -> str:
    return " or ".join(map(str, items))


def format_list(items: Iterable[object], max_items: int = 6) -> str:
    """Join the first `max_items` items with commas, and append the count omitted."""
    names = [str(item) for item in items]
    omitted = f" and {len(names) - max_items} more" if len(names) > max_items else ""
    return ", ".join(names[:max_items]) + omitted
