"""Validation of a training run's model, overrides and seeds. It must not import torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.seeds import MAX_SEEDS
from motionboard.models.registry import MODELS, get_model
from motionboard.models.settings import SEED, Hyperparameters

DEFAULT_SEED = 10


class RunConfig(NamedTuple):
    model: str
    overrides: Hyperparameters
    seeds: list[int]

    def get_hyperparameters(self, benchmark: Benchmark) -> Hyperparameters:
        model = MODELS[self.model]
        if reason := model.explain_incompatibility(benchmark):
            raise MotionboardError(reason)
        return model.get_hyperparameters(benchmark) | model.parse_overrides(self.overrides)


def parse_run_config(
    model: str, overrides: Mapping[str, object], seeds: Sequence[object]
) -> RunConfig:
    """Validate the arguments of a form, REST request or command."""
    parsed_overrides = get_model(model).parse_overrides(overrides)
    seed_values = [int(SEED.parse_value("A seed", seed)) for seed in seeds] or [DEFAULT_SEED]
    if len(seed_values) > MAX_SEEDS or len(set(seed_values)) < len(seed_values):
        raise MotionboardError(
            f"Expected up to {MAX_SEEDS} distinct seeds, got {seed_values!s:.80}.",
            field_name="seeds",
        )
    return RunConfig(model, parsed_overrides, seed_values)
