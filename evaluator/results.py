"""The result of scoring, and the list of scores that REST, the command line and Python return."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import stdev
from typing import Any, NamedTuple, NotRequired, TypedDict

from motionboard.evaluator import score_tables
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import format_list
from motionboard.evaluator.names import UnknownName, resolve_column, resolve_name
from motionboard.evaluator.protocol import OVERALL, Floats, Indices, Values
from motionboard.evaluator.scenes import Scene


class Score(TypedDict):
    scene: str
    metric: str
    horizon_ms: int | None
    value: float
    unit: str
    margin: NotRequired[float | None]
    """Half the width of its 95% interval, where it has one"""
    true_motion: NotRequired[float | None]
    """What the true motion scores, where that is not zero"""
    spread: NotRequired[float | None]
    """The standard deviation over seeds, where the value is their mean"""


class RankingScore(Score):
    """The overall score that ranks the board. A null `horizon_ms` is the mean over horizons."""

    title: str


# The REST schema takes its descriptions from the docstrings. This package cannot import pydantic.
Score.__pydantic_config__ = {"use_attribute_docstrings": True}  # type: ignore[attr-defined]


def build_score_list(
    benchmark: Benchmark,
    values: Values,
    by_seed: Sequence[Values] = (),
    means: Floats | None = None,
) -> list[Score]:
    """Flatten `values`. Margins need `means`, from `Benchmark.compute_recording_means`."""
    scores = []
    for scene in (name for name in (*benchmark.board_scenes[1:], OVERALL) if name in values):
        margins = dict(_compute_margins(benchmark, scene, means))
        for column in benchmark.protocol.columns + benchmark.protocol.plausibility_columns:
            if (value := values[scene].get(column.key)) is None:
                continue
            score = Score(
                scene=scene,
                metric=column.metric.name,
                horizon_ms=column.horizon_ms,
                value=value,
                unit=column.metric.unit,
            )
            if column.key in margins:
                score["margin"] = margins[column.key]
            if not column.metric.is_rankable or column.key in benchmark.true_motion[scene]:
                score["true_motion"] = benchmark.get_ground_truth_value(scene, column) or 0.0
            if by_seed and column.metric.is_rankable:
                score["spread"] = stdev(seed[scene][column.key] for seed in by_seed)
            scores.append(score)
    return scores


def build_ranking_score(
    benchmark: Benchmark,
    values: Values,
    by_seed: Sequence[Values] = (),
    means: Floats | None = None,
) -> RankingScore | None:
    """Return None without an overall score. The parameters are those of `build_score_list`."""
    protocol, clusters = benchmark.protocol, benchmark.clusters[OVERALL]
    column = protocol.ranking
    if (value := column.get_value(values.get(OVERALL, {}))) is None:
        return None
    score = RankingScore(
        title=column.title,
        scene=OVERALL,
        metric=column.metric.name,
        horizon_ms=column.horizon_ms,
        value=value,
        unit=column.metric.unit,
    )
    if means is not None and not benchmark.explain_missing_interval(OVERALL, column):
        selected = means[protocol.get_window_column_slice(column), clusters.recordings]
        score["margin"] = float(clusters.estimate_mean(selected.mean(axis=0)).compute_margin())
    if by_seed:
        score["spread"] = stdev(column.get_value(seed[OVERALL]) or 0.0 for seed in by_seed)
    return score


def _compute_margins(
    benchmark: Benchmark, scene: str, means: Floats | None
) -> Iterable[tuple[str, float]]:
    if means is None or not (clusters := benchmark.clusters[scene]).has_enough_recordings:
        return ()
    margins = clusters.estimate_mean(means[:, clusters.recordings]).compute_margin().tolist()
    return zip((column.key for column in benchmark.protocol.window_columns), margins, strict=True)


CUT_OBSERVED = "The observed frames in front of the prediction were cut off"
REORDERED_BY_OBSERVED = (
    "The windows were in another order, and were put right by their observed frames"
)
REORDERED_BY_IDS = "The windows were in another order, and were put right by their ids"
REORDERED_BY_FIRST_FRAME = (
    "The windows were in another order, and were put right by the input that each one continues"
)
CUT_LAST_OBSERVED = "The last observed frame in front of the prediction was cut off"
STATED_ORDER_KEPT = (
    "The windows were scored in the order that their ids or observed frames state, but their "
    "first frames suggest another. Check that both were saved from the same batches"
)
IGNORED = "Arrays that hold no motion were ignored"


class Batch(NamedTuple):
    """A model's finite output for some of a scene's windows."""

    scene: Scene
    indices: Indices
    predicted: Floats


@dataclass(frozen=True)
class Result:
    benchmark: Benchmark
    values: Values = field(repr=False)
    window_errors: dict[str, Floats] = field(repr=False)
    """Maps `SCENE.METRIC` to errors of shape (windows, horizons), in the order of the inputs.

    The windows of the other partition are NaN.
    """
    notes: list[str]
    """How the files were adjusted, and what could not be scored."""
    predictions: dict[Scene, Floats] = field(repr=False)
    """The predictions for `Benchmark.viewer_windows`, as they were scored."""
    private: Result | None = field(default=None, repr=False)
    """The same predictions, scored on `Benchmark.private`."""
    by_seed: Sequence[Values] = field(default=(), repr=False)
    """The values of each seed, if `values` and `window_errors` are means over several seeds."""

    @property
    def scores(self) -> list[Score]:
        means = self.benchmark.compute_recording_means(self.window_errors)
        return build_score_list(self.benchmark, self.values, self.by_seed, means)

    @property
    def ranking_score(self) -> RankingScore | None:
        means = self.benchmark.compute_recording_means(self.window_errors)
        return build_ranking_score(self.benchmark, self.values, self.by_seed, means)

    @property
    def margin(self) -> float | None:
        """Half the width of the 95% interval of `value()`, or None if it has no interval."""
        return score.get("margin") if (score := self.ranking_score) else None

    def value(
        self, metric: str | None = None, horizon_ms: int | None = None, scene: str = OVERALL
    ) -> float:
        """Return one score, or its mean over all horizons if `horizon_ms` is None.

        Without arguments, that is the figure that ranks the board. Names match in any case.
        `UnknownName`, a `KeyError`, lists the valid ones.
        """
        column = resolve_column(self.benchmark.protocol, metric, horizon_ms)
        scene = resolve_name("scene", scene, self.benchmark.board_scenes)
        if (value := column.get_value(self.values.get(scene, {}))) is None:
            scenes = [n for n, row in self.values.items() if column.get_value(row) is not None]
            raise UnknownName(
                f"The predictions have no {column.title} for the scene {scene!r}. Scenes that "
                f"have it: {format_list(scenes, 40) or 'none'}. {' '.join(self.notes)}".rstrip()
            )
        return value

    def build_report(self) -> dict[str, Any]:
        """Return the JSON that `motionboard score --json` prints."""
        return {
            "benchmark": self.benchmark.name,
            "data_label": self.benchmark.label,
            "data_hash": self.benchmark.data_hash,
            "notes": self.notes,
            "ranking_score": self.ranking_score,
            "scores": self.scores,
        } | ({"private": self.private.build_report()} if self.private else {})

    def format_text(self, *, all_metrics: bool = False) -> str:
        """Return the ranking figure and its metric's table or, with `all_metrics`, every table."""
        report = self.build_report()
        footer = [*score_tables.list_notes(report), score_tables.format_source(report)]
        return "\n".join([score_tables.format_text(report, all_metrics=all_metrics), "", *footer])

    def __str__(self) -> str:
        return self.format_text()

    def _repr_html_(self) -> str:
        return score_tables.format_html(self.build_report())


def score_partitions(benchmark: Benchmark, build_result: Callable[[Benchmark], Result]) -> Result:
    private = build_result(benchmark.private) if benchmark.private else None
    return replace(build_result(benchmark), private=private)
