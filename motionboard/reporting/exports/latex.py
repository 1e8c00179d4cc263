"""LaTeX export as booktabs tables, in the layout of each protocol's papers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat

from motionboard.evaluator.benchmark import format_scene_title
from motionboard.evaluator.protocol import Column, Metric
from motionboard.reporting.cells import ColumnValues, format_value
from motionboard.reporting.exports.latex_escape import escape_latex
from motionboard.reporting.exports.table import ExportTable

# A table cannot break across pages, so a long leaderboard is split into several tables.
_ROWS_PER_PAGE = 48
# Tables with many scenes are also split, because scaling them to fit would be unreadable.
_MAX_VALUE_COLUMNS, _MAX_INTERVAL_COLUMNS = 32, 17
_RANK_FORMATS = "%s", r"\textbf{%s}", r"\underline{%s}"
_SOURCE_MARKS = {
    "predictions": (r"$^\dagger$", "uploaded predictions, unverified"),
    "reproduced": (r"$^\ddagger$", "reproduced by the site from its source code"),
    "published": (r"$^\ast$", "published"),
}
_RULE = r"\midrule"


def format_latex(table: ExportTable) -> str:
    has_horizons = any(metric.horizons_ms[1:] for metric in table.view.term.groups)
    horizons = sorted({column.horizon_ms or 0 for column in table.view.term.columns})
    tables = [] if has_horizons else [*_format_metric_tables(table)]
    for scenes in _chunk_scenes(table, _MAX_VALUE_COLUMNS // len(horizons)) if has_horizons else ():
        tables += _format_horizon_tables(table, scenes, horizons)
    for scenes in _chunk_scenes(table, _MAX_INTERVAL_COLUMNS):
        if table.is_comparison:
            tables.append(_format_difference_table(table, scenes))
        elif not table.benchmark.explain_missing_interval(table.view.scene, table.view.column):
            tables += _format_interval_tables(table, scenes)
    # LaTeX limits the number of pending floats, so flush them when there are many.
    separator = "\n\\clearpage\n" if len(tables) > 4 else "\n\n"
    return "% Needs \\usepackage{booktabs,graphicx}\n" + separator.join(tables) + "\n"


def _chunk_scenes(table: ExportTable, count: int) -> list[list[str]]:
    return [table.scenes[r.start : r.stop] for r in _split_into_ranges(len(table.scenes), count)]


def _format_horizon_tables(
    table: ExportTable, scenes: list[str], horizons: list[int]
) -> Iterator[str]:
    """Yield tables with scenes and horizons as columns, and metrics and methods as rows."""
    metrics = [m for m in table.view.term.groups if any(c.metric is m for c in table.columns)]
    metrics = [
        m for m in metrics if not table.published_rows or m.name in table.published_rows.metrics
    ]
    values = {metric: _format_metric_rows(table, metric, scenes, horizons) for metric in metrics}
    width = len(horizons)
    titles = [
        rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(format_scene_title(s))}}}" for s in scenes
    ]
    starts = range(2, 2 + width * len(scenes), width)
    head = [
        _format_row("", *titles),
        " ".join(rf"\cmidrule(lr){{{start}-{start + width - 1}}}" for start in starts),
        _format_row("Time (ms)", *map(str, horizons * len(scenes))),
    ]
    truth = {metric: _format_true_values(table, metric, scenes, horizons) for metric in metrics}
    names = _format_names(table, brief=True)
    caption = _format_score_caption(table)
    for indices in _split_into_ranges(len(table.export_rows), _ROWS_PER_PAGE // len(metrics) - 2):
        body = []
        for metric in metrics:
            heading = escape_latex(f"{metric.title} ({metric.unit})")
            body += [_RULE, _format_row(rf"\textit{{{heading}}}")]
            body += [_format_row(names[index], *values[metric][index]) for index in indices]
            if truth[metric]:
                body.append(_format_row("True motion", *truth[metric]))
        yield _format_table(caption, "l" + "r" * width * len(scenes), head + body)


def _format_metric_tables(table: ExportTable) -> Iterator[str]:
    """Yield tables of the view's scene with metrics as columns, for metrics without horizons."""
    scene, columns = table.view.scene, table.columns
    titles = (escape_latex(f"{column.metric.title} ({column.metric.unit})") for column in columns)
    head, caption = _format_row("Method", *titles), _format_score_caption(table)
    texts = [_format_column(f) for f in table.get_column_values(scene, columns, intervals=False)]
    true_values = [_format_cell(c.metric, v) for c, v in table.get_true_values(scene).items()]
    names = _format_names(table)
    truth = [_RULE, _format_row("True motion", *true_values)] if true_values else []
    for indices in _split_into_ranges(len(table.export_rows), _ROWS_PER_PAGE - 8):
        body = [_format_row(names[i], *(column[i] for column in texts)) for i in indices]
        yield _format_table(caption, "l" + "r" * len(columns), [head, _RULE, *body, *truth])


def _format_score_caption(table: ExportTable) -> str:
    is_ranked = table.view.term.columns[0].metric.is_rankable
    has_rank_marks = is_ranked and not table.published_rows
    parts = [
        table.caption,
        "Column-wise best in bold, second best underlined." if has_rank_marks else "",
        "Subscripts are standard deviations over seeds." if table.has_seeds else "",
        table.benchmark.protocol.caveat if is_ranked else "",
        table.published_note,
    ]
    return _format_caption(table, " ".join(filter(None, parts)))


def _format_metric_rows(
    table: ExportTable, metric: Metric, scenes: list[str], horizons: list[int]
) -> list[tuple[str, ...]]:
    """Return each row's cell texts, ordered by scene and then by horizon."""
    columns = [column for column in table.view.term.columns if column.metric is metric]
    texts, blank = [], [""] * len(table.export_rows)
    for scene in scenes:
        column_values = table.get_column_values(scene, columns, intervals=False)
        by_horizon = {v.column.horizon_ms: _format_column(v) for v in column_values}
        texts += [by_horizon.get(ms, blank) for ms in horizons]
    return list(zip(*texts, strict=True))


def _format_true_values(
    table: ExportTable, metric: Metric, scenes: list[str], horizons: list[int]
) -> list[str]:
    true_values = [
        table.benchmark.get_ground_truth_value(scene, Column(metric, ms))
        for scene in scenes
        for ms in horizons
    ]
    texts = ["" if value is None else metric.format_value(value) for value in true_values]
    return texts if any(texts) else []


def _format_interval_tables(table: ExportTable, scenes: list[str]) -> Iterator[str]:
    column = table.view.column
    by_scene = [_format_intervals(*table.get_column_values(scene, [column])) for scene in scenes]
    head = _format_row(
        "Rank", "Method", *(escape_latex(format_scene_title(scene)) for scene in scenes)
    )
    caption = f"{table.benchmark.name} ({table.benchmark.label}). {column.title}"
    caption += f" ({column.metric.unit}).{table.filter_note} {table.interval_note}"
    caption, names = _format_caption(table, caption), _format_names(table)
    for indices in _split_into_ranges(len(table.entries), _ROWS_PER_PAGE):
        body = []
        for index in indices:
            row, values = table.export_rows[index], (texts[index] for texts in by_scene)
            body.append(_format_row(escape_latex(row.rank), names[index], *values))
        yield _format_table(caption, "rl" + "r" * len(by_scene), [head, _RULE, *body])


def _format_difference_table(table: ExportTable, scenes: list[str]) -> str:
    rows: dict[str, dict[str, str]] = {}
    for scene in scenes:
        for difference in table.list_differences(scene):
            entries = difference.entry, difference.baseline
            pair = " $-$ ".join(escape_latex(table.labels[entry]) for entry in entries)
            text = escape_latex(difference.text).replace("-", "$-$")
            is_bold = difference.is_significant
            rows.setdefault(pair, {})[scene] = rf"\textbf{{{text}}}" if is_bold else text
    head = _format_row("", *(escape_latex(format_scene_title(scene)) for scene in scenes))
    body = [_format_row(pair, *(row.get(s, "--") for s in scenes)) for pair, row in rows.items()]
    caption = (
        f"{table.benchmark.name} ({table.benchmark.label}). {table.difference_note} "
        f"{table.interval_note} Bold intervals exclude zero."
    )
    return _format_table(escape_latex(caption), "l" + "r" * len(scenes), [head, _RULE, *body])


def _split_into_ranges(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def _format_caption(table: ExportTable, text: str) -> str:
    marks = [
        f" {mark}{meaning}."
        for source, (mark, meaning) in _SOURCE_MARKS.items()
        if source in table.sources
    ]
    return escape_latex(text.strip()) + "".join(marks)


def _format_names(table: ExportTable, *, brief: bool = False) -> list[str]:
    """Return each row's escaped label, made unique by its owner or else by its submission id.

    `brief` shortens a long label, so that it cannot shrink a wide table.
    """
    rows = table.export_rows
    labels = [
        f"{row.label[:20]}…{row.label[-12:]}" if brief and len(row.label) > 36 else row.label
        for row in rows
    ]
    owner_suffixes = [row.owner and f" ({row.owner[:20]})" for row in rows]
    id_suffixes = [f" #{row.entry.submission_id}" if row.entry else "" for row in rows]
    for suffixes in owner_suffixes, id_suffixes:
        counts = Counter(map(str.casefold, labels))
        labels = [
            label + suffix if counts[label.casefold()] > 1 else label
            for label, suffix in zip(labels, suffixes, strict=True)
        ]
    return [
        escape_latex(label) + _SOURCE_MARKS.get(row.source, ("",))[0]
        for label, row in zip(labels, rows, strict=True)
    ]


def _format_column(values: ColumnValues) -> list[str]:
    metric = values.column.metric
    return list(map(_format_cell, repeat(metric), values.values, values.ranks, values.spreads))


def _format_intervals(values: ColumnValues) -> list[str]:
    metric = values.column.metric
    return [
        _format_cell(metric, value, rank)
        + ("" if margin is None else rf" $\pm$ {metric.format_value(margin)}")
        for value, rank, margin in zip(values.values, values.ranks, values.margins, strict=True)
    ]


def _format_cell(
    metric: Metric, value: float | None, rank: int = 0, spread: float | None = None
) -> str:
    if value is None:
        return "--"
    text = _RANK_FORMATS[rank] % format_value(metric, value)
    return text if spread is None else rf"{text}$_{{\pm {metric.format_value(spread)}}}$"


def _format_row(first: str, *cells: str) -> str:
    # Without braces, the previous row's \\ would parse a leading [ or * as its argument.
    return " & ".join([first and f"{{{first}}}", *cells]) + r" \\"


def _format_table(caption: str, alignment: str, lines: Sequence[str]) -> str:
    header = [
        r"\begin{table*}",
        r"\centering\small\setlength{\tabcolsep}{3pt}\setlength{\belowcaptionskip}{4pt}",
        rf"\caption{{{caption}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
    ]
    footer = [r"\bottomrule", r"\end{tabular}}", r"\end{table*}"]
    return "\n".join([*header, r"\toprule", *lines, *footer])
