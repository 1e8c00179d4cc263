"""Query parameters of leaderboard and comparison views, shared by the pages and the REST API."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Request
from pydantic import BaseModel, Field, model_validator

from motionboard.evaluator.benchmark import Benchmark
from motionboard.reporting.levels import Level
from motionboard.reporting.views import Sort, View, resolve_ranking
from motionboard.store.boards.phases import Phase, get_phase
from motionboard.store.boards.service import get_board, load_board_benchmark
from motionboard.store.challenges.visibility import can_see_private
from motionboard.store.leaderboard.cache import Standings, StandingsCache
from motionboard.store.leaderboard.final_ranking import (
    compute_final_ids,
    list_participant_final_ids,
)
from motionboard.store.leaderboard.ranking import Ranking, get_ranking
from motionboard.store.tables import Board, Submission, User

PAGE_SIZE = 50


class ViewQuery(BaseModel):
    scene: Annotated[str | None, Field(description="A scene's name; by default `all`")] = None
    term: Annotated[str | None, Field(description="Which columns a page or export shows")] = None
    metric: Annotated[str | None, Field(description="The metric to rank or compare by")] = None
    horizon_ms: Annotated[int | None, Field(description="Default: the mean over horizons")] = None

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value != ""}

    def resolve_view(self, benchmark: Benchmark, default_scene: str | None = None) -> View:
        scene = self.scene or default_scene
        return View(*resolve_ranking(benchmark, scene, self.term, self.metric, self.horizon_ms))


class ComparisonQuery(ViewQuery):
    id: Annotated[list[int], Field(description="Repeat it for each submission")] = []


class FilteredQuery(ViewQuery):
    level: Annotated[Level | None, Field(description="Exclude entries of a lower level")] = None
    verified: Annotated[bool, Field(description="The same as `level=verified`")] = False

    def resolve_view(self, benchmark: Benchmark, default_scene: str | None = None) -> View:
        min_level = self.level or ("verified" if self.verified else "predictions")
        return replace(super().resolve_view(benchmark, default_scene), min_level=min_level)


class BoardQuery(FilteredQuery):
    sort: Sort = "rank"
    reverse: bool = False
    page: Annotated[int, Field(ge=1, le=10**6)] = 1
    page_size: Annotated[int, Field(ge=1, le=1000)] = PAGE_SIZE


@dataclass(frozen=True)
class BoardPage:
    """One page of a leaderboard. It holds all inputs of the response, and serves as a cache key."""

    cache: StandingsCache
    benchmark: Benchmark
    board: Board = field(compare=False)
    board_id: int
    revision: int
    phase: Phase
    view: View
    number: int
    size: int

    @property
    def standings(self) -> Standings:
        return self.cache.get_standings(self.benchmark, self.board)

    @property
    def ranking(self) -> Ranking:
        return get_ranking(self.standings, self.view)

    @property
    def row_slice(self) -> slice:
        return slice((self.number - 1) * self.size, self.number * self.size)

    def build_link(self, number: int = 1, **changes: Any) -> str:
        paging = {"page": number > 1 and number, "page_size": self.size != PAGE_SIZE and self.size}
        return build_view_query(self.view, paging, **changes)


def resolve_board_page(
    request: Request, benchmark: Benchmark, board: Board, query: BoardQuery
) -> BoardPage:
    view = replace(query.resolve_view(benchmark), sort=query.sort, reverse=query.reverse)
    cache = request.app.state.standings
    version = board.id, board.revision, get_phase(board)
    page = BoardPage(cache, benchmark, board, *version, view, query.page, query.page_size)
    if not benchmark.is_private or can_see_private(None, board):
        # Marks the response as public, so `ResponseCache` can reuse it for this revision and phase.
        request.state.board_page = page
    return page


def get_current_ranking(request: Request, benchmark: Benchmark, view: View) -> Ranking:
    board = get_board(request.app.state.site, benchmark)
    return get_ranking(request.app.state.standings.get_standings(benchmark, board), view)


def list_own_finals(request: Request, user: User, benchmark: Benchmark, board: Board) -> list[int]:
    standings = request.app.state.standings.get_standings(benchmark, board)
    return list_participant_final_ids(request.app.state.site, user, standings.entry_index, board)


def is_in_final_ranking(request: Request, submission: Submission) -> bool:
    board = submission.board
    benchmark = load_board_benchmark(request.app.state.site, board)
    standings = request.app.state.standings.get_standings(benchmark, board)
    is_public = submission.visibility == "public"
    return is_public and submission.id in compute_final_ids(standings.entry_index, board)


def build_view_query(view: View, extra: dict[str, Any], **changes: Any) -> str:
    """Return the query string of `view` with `changes` applied, plus the `extra` parameters."""
    target = replace(view, **changes)
    parameters = target.parameters | {
        "sort": target.sort != "rank" and target.sort,
        "reverse": target.reverse and "true",
    }
    values = {name: value for name, value in (parameters | extra).items() if value}
    return "?" + urlencode(values, doseq=True)


@dataclass
class _CacheSlot[Result]:
    lock: threading.Lock = field(default_factory=threading.Lock)
    latest: tuple[int, Result] | None = None


def cache_per_revision[Extra: Hashable, Result](
    render: Callable[[BoardPage, Extra], Result],
) -> Callable[[BoardPage, Extra], Result]:
    """Cache `render` until the revision changes. A newer result also serves older requests."""
    get_slot = lru_cache(maxsize=16)(lambda *_: _CacheSlot[Result]())

    def get_cached(page: BoardPage, extra: Extra) -> Result:
        slot = get_slot(replace(page, revision=0), extra)
        with slot.lock:
            if slot.latest is None or slot.latest[0] < page.revision:
                slot.latest = page.revision, render(page, extra)
            return slot.latest[1]

    return get_cached
