"""Resolves the scene, columns and sort order that a leaderboard request selects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.names import resolve_column, resolve_name
from motionboard.evaluator.protocol import OVERALL, Column, Metric, Protocol, Term
from motionboard.reporting.levels import Level

Sort = Literal["rank", "method", "submitted"]


class ViewChanges(TypedDict):
    term: Term
    column: Column


@dataclass(frozen=True)
class View:
    scene: str
    term: Term
    column: Column
    """The entries are ranked by this column."""
    sort: Sort = "rank"
    reverse: bool = False
    min_level: Level = "predictions"

    @property
    def columns(self) -> tuple[Column, ...]:
        """These are the term's columns, preceded by the ranking column if the term lacks it."""
        leading = [c for c in (self.column, self.term.ranking) if c not in self.term.columns]
        return (*leading[:1], *self.term.columns)

    @property
    def parameters(self) -> dict[str, object]:
        """These query parameters select the view on any page. Sorting applies only to the board."""
        has_custom_ranking = self.column != self.term.ranking
        parameters = {
            "scene": self.scene,
            "term": self.term.name,
            "metric": has_custom_ranking and self.column.metric.name,
            "horizon_ms": has_custom_ranking and self.column.horizon_ms,
            "level": self.min_level != "predictions" and self.min_level,
        }
        return {name: value for name, value in parameters.items() if value}

    def get_custom_parameters(self, protocol: Protocol) -> dict[str, object]:
        """Return `parameters` without the defaults, so that the default view needs no query."""
        defaults = {"scene": OVERALL}
        if self.column == protocol.ranking:
            defaults["term"] = protocol.terms[0].name
        return {k: value for k, value in self.parameters.items() if value != defaults.get(k)}

    def select_term(self, term: Term) -> ViewChanges:
        """Return the changes that show `term`, keeping the metric and horizon if it has them."""
        metric = self.column.metric
        if self.column in term.columns or not term.columns[0].metric.is_rankable:
            return ViewChanges(term=term, column=self.column)
        if metric in term.groups and metric is not term.ranking.metric:
            return ViewChanges(term=term, column=_get_default_column(metric))
        return ViewChanges(term=term, column=term.ranking)

    def select_column(self, protocol: Protocol, column: Column) -> ViewChanges:
        """Return the changes that rank by `column`, keeping the term if it has that column."""
        return ViewChanges(term=_find_term([self.term, *protocol.terms], column), column=column)

    def select_metric(self, protocol: Protocol, metric: Metric) -> ViewChanges:
        """Return the changes that rank by `metric`, keeping the horizon if it has it."""
        columns = list_horizon_columns(protocol, metric)
        matching = (column for column in columns if column.horizon_ms == self.column.horizon_ms)
        return self.select_column(protocol, next(matching, columns[0]))


def list_horizon_columns(protocol: Protocol, metric: Metric) -> list[Column]:
    """Return the mean over horizons and each horizon of the metrics with the title of `metric`."""
    columns = [column for column in protocol.columns if column.metric.title == metric.title]
    return list(dict.fromkeys([_get_default_column(columns[0].metric), *columns]))


def _get_default_column(metric: Metric) -> Column:
    return Column(metric) if metric.horizons_ms[1:] else metric.list_columns()[0]


def _find_term(terms: Sequence[Term], column: Column) -> Term:
    """Return the first of `terms` that has `column` or, failing that, its metric."""
    matching_terms = [term for term in terms if column in term.columns]
    matching_terms += [term for term in terms if column.metric in term.groups]
    return (matching_terms or terms)[0]


def resolve_ranking(
    benchmark: Benchmark,
    scene: str | None,
    term_name: str | None,
    metric_name: str | None,
    horizon_ms: int | None,
) -> tuple[str, Term, Column]:
    """Return the scene, term and column, with defaults. An invalid value lists the choices."""
    protocol = benchmark.protocol
    scene = resolve_name("scene", scene or OVERALL, benchmark.board_scenes)
    terms = {term.name: term for term in protocol.terms}
    term = terms[resolve_name("term", term_name, terms)] if term_name else None
    column = (term or protocol.terms[0]).ranking
    if metric_name or horizon_ms is not None:
        column = resolve_column(protocol, metric_name or column.metric.name, horizon_ms)
    return scene, term or _find_term(protocol.terms, column), column
