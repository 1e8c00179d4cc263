"""Progress bars on standard error, so that other programs can parse standard output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


@contextmanager
def show_progress_bar(
    title: str, *, enabled: bool = True, show_time_remaining: bool = False
) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed amount and the total amount."""
    columns = (
        TextColumn(title, markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True)
        if show_time_remaining
        else TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=Console(stderr=True), disable=not enabled)
    task = bar.add_task(title, total=None)

    def update_progress(completed: int, total: int) -> None:
        # Start on the first update, so that an earlier failure prints no empty bar.
        if enabled and not bar.live.is_started:
            bar.start()
        bar.update(task, completed=completed, total=total)

    try:
        yield update_progress
    finally:
        if bar.live.is_started:
            bar.stop()
