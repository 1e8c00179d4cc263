"""Renders a local comparison as one page that embeds the site's styles and scripts."""

import gzip
import hashlib
import json
import posixpath
import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from jinja2.utils import htmlsafe_json_dumps

from motionboard.app.template_environment import create_environment
from motionboard.evaluator.protocol import Values
from motionboard.evaluator.results import Result
from motionboard.reporting.charts.entry_charts import EntryCharts, build_joint_heatmaps
from motionboard.reporting.comparison_json import build_paired_comparison
from motionboard.reporting.differences import list_shared_scenes
from motionboard.reporting.entries import BaseEntry
from motionboard.reporting.exports import WRITERS, Writer
from motionboard.reporting.exports.table import ExportTable
from motionboard.reporting.result_viewer import ResultViewer
from motionboard.reporting.viewer_json import build_catalogue, build_window
from motionboard.reporting.views import View

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_ENTRY_MODULES = "chart-download.js", "report/scene-tabs.js", "viewer/main.js"
_REPLACED_MODULES = {"viewer/fetch-json.js": "report/embedded-json.js"}
_RELATIVE_IMPORT = re.compile(r'(?<= from ")\.[^"]+')


def render_report(
    table: ExportTable, results: Mapping[BaseEntry, Result], joint_errors: list[Values]
) -> str:
    """Return the page. `results` and `joint_errors` are in the order of `table.entries`."""
    benchmark, view, labels = table.benchmark, table.view, table.labels
    scenes = list_shared_scenes(benchmark, table.entries)
    if view.scene not in scenes:
        view = replace(view, scene=scenes[0])
    windows = ResultViewer(benchmark, results, view.column)
    import_map = htmlsafe_json_dumps({"imports": _embed_modules()})
    main_module = "".join(f'import "{path}";' for path in _ENTRY_MODULES)

    def list_term_views(scene_view: View) -> list[View]:
        return [
            replace(
                scene_view, term=term, column=view.column if term is view.term else term.ranking
            )
            for term in benchmark.protocol.terms
        ]

    return (
        create_environment()
        .get_template("comparison/report.html")
        .render(
            benchmark=benchmark,
            view=view,
            views=[replace(view, scene=scene) for scene in scenes],
            list_term_views=list_term_views,
            labels=labels,
            results=results,
            differences={scene: table.list_differences(scene) for scene in scenes},
            plots=EntryCharts(benchmark, labels),
            heatmaps={
                scene: build_joint_heatmaps(labels, [errors.get(scene) for errors in joint_errors])
                for scene in scenes
            },
            windows=windows,
            responses=_embed_responses(table, windows),
            downloads=_embed_exports(table),
            embed_file=lambda path, media_type: _build_data_url(_read_static(path), media_type),
            import_map=import_map,
            import_map_hash="sha256-"
            + _encode_base64(hashlib.sha256(import_map.encode()).digest()),
            main_module=_build_data_url(main_module, "text/javascript"),
        )
    )


def _embed_modules() -> dict[str, str]:
    """Return a data URL for each module that `_ENTRY_MODULES` need, keyed by its static path.

    A relative import cannot be resolved against a data URL, so each is replaced with such a key.
    """
    urls, pending = {}, list(_ENTRY_MODULES)

    def resolve_import(match: re.Match[str]) -> str:
        pending.append(posixpath.normpath(f"{path}/../{match[0]}"))
        return pending[-1]

    while pending:
        if (path := pending.pop()) not in urls:
            source = _read_static(_REPLACED_MODULES.get(path, path))
            urls[path] = _build_data_url(
                _RELATIVE_IMPORT.sub(resolve_import, source), "text/javascript"
            )
    return urls


def _embed_responses(table: ExportTable, windows: ResultViewer) -> dict[str, str]:
    """Return what the site's `/windows` routes would, as Base64 of gzipped JSON, keyed by path."""

    def compress_json(content: object) -> str:
        text = json.dumps(content, separators=(",", ":"))
        return _encode_base64(gzip.compress(text.encode(), compresslevel=4, mtime=0))

    catalogue = build_catalogue(table.benchmark, windows)
    responses = {"": compress_json(catalogue)}
    for scene in catalogue["scenes"]:
        for index in (window["index"] for window in scene["windows"]):
            path = f"/{quote(scene['name'], safe="!'()*")}/{index}"
            responses[path] = compress_json(build_window(windows, scene["name"], index))
    return responses


def _embed_exports(table: ExportTable) -> list[tuple[str, str, str]]:
    """Return the title, file name and data URL of each export."""
    json_writer = Writer(
        "JSON", lambda t: json.dumps(build_paired_comparison(t)), "application/json", "json"
    )
    return [
        (title, f"{table.file_stem}.{suffix}", _build_data_url(format_table(table), media_type))
        for title, format_table, media_type, suffix in (*WRITERS.values(), json_writer)
    ]


def _read_static(path: str) -> str:
    return (_STATIC_DIRECTORY / path).read_text(encoding="utf-8")


def _build_data_url(text: str, media_type: str) -> str:
    return f"data:{media_type};charset=utf-8;base64,{_encode_base64(text.encode())}"


def _encode_base64(content: bytes) -> str:
    return b64encode(content).decode()
