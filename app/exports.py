"""Responses that download a leaderboard or a comparison as a file."""

from fastapi import Response

from motionboard.reporting.exports import WRITERS, Format
from motionboard.reporting.exports.table import ExportTable


def build_export_response(table: ExportTable, format: Format) -> Response:
    writer = WRITERS[format]
    return build_attachment(table, writer.format_table(table), writer.media_type, writer.suffix)


def build_attachment(
    table: ExportTable, content: str | bytes, media_type: str, suffix: str
) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{table.file_stem}.{suffix}"'}
    return Response(content, media_type=media_type, headers=headers)
