"""Resolves the scene, metric and horizon that a user names, on every interface."""

from collections.abc import Collection

from motionboard.evaluator.errors import MotionboardError, format_list
from motionboard.evaluator.protocol import Column, Protocol

_SEPARATORS = str.maketrans("", "", "_- ")


class UnknownName(MotionboardError, KeyError):
    """A name matches none of the choices that the message lists."""

    # KeyError would show the message in quotes.
    __str__ = MotionboardError.__str__


def find_name(requested: str, choices: Collection[str]) -> str | None:
    """Return the choice that equals `requested`, or else does so without case and separators."""
    if requested in choices:
        return requested
    key = requested.casefold().translate(_SEPARATORS)
    return next((name for name in choices if name.casefold().translate(_SEPARATORS) == key), None)


def resolve_name(kind: str, requested: object, choices: Collection[str]) -> str:
    """Return the choice that `find_name` finds. `kind`, such as "scene", words the error."""
    if (name := find_name(str(requested), choices)) is None:
        advice = f"Choose from {format_list(choices, 40)}." if choices else "It has none."
        raise UnknownName(f"{requested!r} is no {kind} here. {advice}")
    return name


def resolve_column(protocol: Protocol, metric_name: str | None, horizon_ms: int | None) -> Column:
    """Return the column of a metric at `horizon_ms`, or its mean over horizons if that is None.

    Without `metric_name`, the metric is the one that ranks the board.
    """
    if not metric_name and horizon_ms is None:
        return protocol.ranking
    name = metric_name or protocol.ranking.metric.name
    if find_name(str(name), [metric.name for metric in protocol.plausibility]):
        raise UnknownName(f"{name} measures plausibility, which is never ranked.")
    metrics = {metric.name: metric for metric in protocol.metrics}
    metric = metrics[resolve_name("metric", name, metrics)]
    if horizon_ms is None:
        return Column(metric) if len(metric.horizons_ms) > 1 else metric.list_columns()[0]
    # A table shows gjpe_2s as GJPE at 2000 ms, so that is also a valid way to request it.
    columns = {column.horizon_ms: column for column in metric.list_columns()}
    for column in protocol.columns:
        if column.metric.title == metric.title:
            columns.setdefault(column.horizon_ms, column)
    by_horizon = {str(ms): column for ms, column in columns.items() if ms}
    return (
        columns.get(horizon_ms)
        or by_horizon[resolve_name(f"horizon of {metric.name}", horizon_ms, by_horizon)]
    )
