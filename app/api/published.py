"""The route for results published in papers."""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from fastapi import APIRouter
from pydantic import Field

from motionboard.evaluator.published import Paper, PublishedRows, load_papers

router = APIRouter(tags=["leaderboard"])


class PublishedEntry(TypedDict):
    method: str
    source: str
    scores: Annotated[list[dict[str, Any]], Field(description="scene, metric, horizon_ms, value")]


@router.get("/published", name="published")
def list_published_papers() -> list[Paper]:
    """List each paper's tables, with notes on its evaluation. They were not scored here."""
    return load_papers()


def build_published_entries(rows: PublishedRows, scenes: Sequence[str]) -> list[PublishedEntry]:
    columns = [column for metric in rows.metrics.values() for column in metric.list_columns()]
    return [
        PublishedEntry(
            method=method,
            source=rows.paper_by_method[method].short,
            scores=[
                {
                    "scene": scene,
                    "metric": column.metric.name,
                    "horizon_ms": column.horizon_ms,
                    "value": value,
                }
                for scene in scenes
                for column in columns
                if (value := column.get_value(values.get(scene, {}))) is not None
            ],
        )
        for method, values in rows.results.items()
        if values.keys() & scenes
    ]
