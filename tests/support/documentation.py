"""Helpers that check the pages in docs/."""

from pathlib import Path


def read_docs(*page_names):
    directory = Path(__file__).parents[2] / "docs"
    return "".join((directory / f"{name}.md").read_text() for name in page_names)


def list_undocumented(names, text):
    return [name for name in names if name not in text]
