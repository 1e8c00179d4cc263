"""Creates a Jinja environment with the filters of the macros. It works in the base install."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from motionboard.evaluator.benchmark import format_scene_title
from motionboard.evaluator.downloads import compute_download_size
from motionboard.evaluator.formats.npy import format_size
from motionboard.evaluator.inference_cost import format_cost
from motionboard.evaluator.protocol import Column, group_by_metric
from motionboard.reporting.cells import Cell, build_cell, build_cells
from motionboard.reporting.levels import LEVELS
from motionboard.reporting.views import list_horizon_columns
from motionboard.version import __version__

_RANK_FORMATS = ("%s", "<b>%s</b>", "<u>%s</u>")


def create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_cell": lambda cell: Markup(_format_cell(cell)),
        "format_cells": _format_cells,
        "scene_title": format_scene_title,
        "file_size": format_size,
        "utc_datetime": "{:%Y-%m-%d %H:%M} UTC".format,
        "cost": format_cost,
        "group_by_metric": group_by_metric,
    }
    environment.globals |= {
        "version": __version__,
        "Column": Column,
        "LEVELS": LEVELS,
        "build_cell": build_cell,
        "build_cells": build_cells,
        "list_horizon_columns": list_horizon_columns,
        "compute_download_size": compute_download_size,
    }
    return environment


def _format_cell(cell: Cell) -> str:
    """Return a cell's HTML, which contains only numbers. A macro is too slow for 1,000 cells."""
    format_value, html = cell.column.metric.format_value, _RANK_FORMATS[cell.rank] % cell.text
    if cell.margin is not None:
        html += f"<small>±{format_value(cell.margin)}</small>"
    if cell.spread is not None:
        html += (
            f'<small title="Standard deviation over seeds">sd {format_value(cell.spread)}</small>'
        )
    return html


def _format_cells(cells: list[Cell], classes: list[str]) -> Markup:
    pairs = zip(classes, map(_format_cell, cells), strict=True)
    return Markup("".join(f'<td class="{names}">{html}</td>' for names, html in pairs))
