"""Helpers for the tests of exports and published results."""

import json
import shutil
import subprocess

from motionboard.evaluator.benchmark import MANIFEST_FILE, open_benchmark
from motionboard.evaluator.integrity import CHECKSUMS
from tests.support.servers import create_empty_board, require_installed


def compile_latex(directory, body):
    """Compile `body` with the default fonts and the documented packages. Return the PDF's text."""
    require_installed(shutil.which("pdflatex") and shutil.which("pdftotext"), "LaTeX")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (directory / "paper.tex").write_text(preamble + f"\\begin{{document}}\n{body}\\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert log.returncode == 0, log.stdout[-1500:]
    assert "Float too large" not in log.stdout
    return subprocess.check_output(["pdftotext", "-raw", directory / "paper.pdf", "-"], text=True)


def fetch_export(account, board, route="leaderboard", **query):
    response = account.call_api("GET", f"/benchmarks/{board.name}/{route}", params=query)
    assert response.status_code == 200, response.text
    return response.text


def create_board_with_manifest(server, benchmark, **changes):
    """Return an empty board for a copy of `benchmark`, with `changes` applied to its manifest."""
    board = create_empty_board(server, benchmark)
    manifest = json.loads((path := board.directory / MANIFEST_FILE).read_text())
    path.unlink()
    path.write_text(json.dumps(manifest | changes))
    (board.directory / CHECKSUMS).unlink()
    return open_benchmark(server.home, board.name)
