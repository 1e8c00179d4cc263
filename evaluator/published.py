"""Results as published in papers. They are cited and never ranked."""

import tomllib
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import product
from pathlib import Path

from motionboard.evaluator.benchmark import Benchmark, add_overall_mean
from motionboard.evaluator.protocol import Metric, Term, Values
from motionboard.evaluator.registry import PROTOCOLS


@dataclass(frozen=True)
class Table:
    """A paper's table: `rows` of our metrics by metric and method, or other `figures`."""

    name: str
    title: str
    horizons_ms: list[int] = field(default_factory=list)
    rows: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    beside_board: bool = False
    headings: list[str] = field(default_factory=list)
    figures: dict[str, list[str]] = field(default_factory=dict)
    scene_of: dict[str, str] = field(default_factory=dict)
    """The scene of each method whose `figures` may be shown beside a board."""
    incomparable: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Paper:
    name: str
    dataset: str
    licence: str
    protocol: str
    authors: str
    title: str
    short: str
    url: str
    beside_note: str
    """The caveat to show wherever the paper's rows appear beside ours."""
    notes: list[str]
    """How the paper's evaluation differs from our protocol."""
    tables: list[Table]
    scenes: list[str] = field(default_factory=list)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """The metrics that the paper reports, by name."""
        reported = {name for table in self.tables for name in table.rows}
        reported |= {h.lower() for table in self.tables if table.scene_of for h in table.headings}
        return {m.name: m for m in PROTOCOLS[self.protocol].metrics if m.name in reported}

    @cached_property
    def results(self) -> dict[str, Values]:
        """The values of each method. Overall values are our means of the published ones."""
        results: dict[str, Values] = {}
        for table in (table for table in self.tables if table.beside_board):
            cells = list(product(self.scenes, table.horizons_ms))
            for metric, rows in table.rows.items():
                for method, row in rows.items():
                    for (scene, ms), value in zip(cells, row, strict=True):
                        values = results.setdefault(method, {}).setdefault(scene, {})
                        values[f"{metric}@{ms}"] = value
        results = {
            name: add_overall_mean(values, len(self.scenes)) for name, values in results.items()
        }
        for table in self.tables:
            for method, scene in table.scene_of.items():
                printed = zip(table.headings, table.figures[method], strict=True)
                values = {
                    f"{h.lower()}@mean": float(v) for h, v in printed if h not in table.incomparable
                }
                results[method] = {scene: values}
        return results


@dataclass(frozen=True, eq=False)
class PublishedRows:
    """The rows that `papers` report under one protocol. Each method is in one paper."""

    papers: list[Paper]

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        return {name: metric for paper in self.papers for name, metric in paper.metrics.items()}

    @cached_property
    def results(self) -> dict[str, Values]:
        return {method: values for paper in self.papers for method, values in paper.results.items()}

    @cached_property
    def paper_by_method(self) -> dict[str, Paper]:
        return {method: paper for paper in self.papers for method in paper.results}

    @property
    def citation(self) -> str:
        return " and ".join(paper.short for paper in self.papers)

    @property
    def note(self) -> str:
        return " ".join(paper.beside_note for paper in self.papers)

    def list_methods(self, scene: str) -> list[str]:
        return [method for method, values in self.results.items() if scene in values]


@cache
def load_papers() -> list[Paper]:
    papers = []
    for path in sorted(Path(__file__).with_name("papers").glob("*.toml")):
        fields = tomllib.loads(path.read_text(encoding="utf-8"))
        tables = [Table(**table) for table in fields.pop("tables")]
        papers.append(Paper(name=path.stem, tables=tables, **fields))
    return sorted(papers, key=lambda paper: list(PROTOCOLS).index(paper.protocol))


def list_papers(benchmark: Benchmark) -> list[Paper]:
    """Return the papers for `benchmark`, if it is the official dataset."""
    papers = [paper for paper in load_papers() if paper.protocol == benchmark.protocol.key]
    return papers if benchmark.origin == "official" else []


def find_comparable_rows(benchmark: Benchmark, term: Term, scene: str) -> PublishedRows | None:
    """Return the rows of the papers that report `term` and `scene` on the same windows."""
    if benchmark.sealed or benchmark.private or benchmark.is_private:
        return None
    papers = [
        paper
        for paper in list_papers(benchmark)
        if term.columns[0].metric.name in paper.metrics
        and any(scene in values for values in paper.results.values())
    ]
    return PublishedRows(papers) if papers else None
