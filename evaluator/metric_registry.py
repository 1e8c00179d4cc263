"""Registers a metric's name, unit and direction together with the function that computes it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from motionboard.evaluator.protocol import Metric
from motionboard.evaluator.skeleton import Skeleton


class _Entry[Input, Output](NamedTuple):
    metric: Metric
    compute: Callable[[Input], Output]
    requires: Callable[[Skeleton], object]


class MetricRegistry[Input, Output]:
    """Metrics whose functions take the same input, in the order of their columns."""

    def __init__(self, *, per_window: bool = False) -> None:
        """`per_window` states whether the functions return a value for each window."""
        self._per_window = per_window
        self.entries: dict[str, _Entry[Input, Output]] = {}

    def register(
        self, metric: Metric, requires: Callable[[Skeleton], object] = lambda skeleton: True
    ) -> Callable[[Callable[[Input], Output]], Callable[[Input], Output]]:
        """Return a decorator that registers `metric` for the skeletons that satisfy `requires`."""

        def decorate(compute: Callable[[Input], Output]) -> Callable[[Input], Output]:
            if metric.name in self.entries:
                raise ValueError(f"the metric {metric.name} is already registered")
            registered = replace(metric, per_window=self._per_window)
            self.entries[metric.name] = _Entry(registered, compute, requires)
            return compute

        return decorate

    @property
    def version(self) -> int:
        """The protocol version that has every registered metric."""
        return max(entry.metric.since_version for entry in self.entries.values())

    def build_metrics(
        self, skeleton: Skeleton, horizons_ms: tuple[int, ...] = (), **fields: str
    ) -> tuple[Metric, ...]:
        """Return the metrics for `skeleton`, at `horizons_ms` unless they have their own.

        Descriptions are formatted with `fields`, the `root` joint's title and the `joints` count.
        """
        fields |= {"root": skeleton.root_title, "joints": str(len(skeleton.joints))}
        return tuple(
            replace(
                metric,
                description=metric.description.format_map(fields),
                horizons_ms=metric.horizons_ms or horizons_ms,
            )
            for metric, _, requires in self.entries.values()
            if requires(skeleton)
        )

    def compute(self, metrics: Iterable[Metric], data: Input) -> dict[str, Output]:
        """Return the value of each of `metrics` on `data`, by name."""
        return {metric.name: self.entries[metric.name].compute(data) for metric in metrics}
