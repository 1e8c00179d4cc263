"""Published rows stand under their own variant of a protocol, and match their sources."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from motionboard.evaluator.published import PublishedRows, find_comparable_rows, load_papers
from motionboard.evaluator.registry import PROTOCOLS


def get_rows(protocol_key):
    return PublishedRows([paper for paper in load_papers() if paper.protocol == protocol_key])


@pytest.mark.parametrize("protocol_key", PROTOCOLS)
def test_each_method_has_one_source_and_only_columns_of_its_protocol(protocol_key):
    rows, keys = get_rows(protocol_key), {column.key for column in PROTOCOLS[protocol_key].columns}
    assert len(rows.results) == sum(len(paper.results) for paper in rows.papers)
    assert all(row.keys() <= keys for values in rows.results.values() for row in values.values())


def test_board_has_the_rows_of_every_source_of_its_variant(synthetic_benchmark):
    def find_rows(protocol_key, term_index=0, scene="all"):
        protocol = PROTOCOLS[protocol_key]
        benchmark = replace(synthetic_benchmark, protocol=protocol, origin="official", sealed=False)
        return find_comparable_rows(benchmark, protocol.terms[term_index], scene)

    assert find_rows("h36m-256").list_methods("all") == ["HisRep", "LTD", "MSR-GCN", "PGBIG"]
    assert find_rows("h36m-256").citation == "Mao et al. (2020) and Ma et al. (2022)"
    errors = [find_rows(f"h36m-{v}").results["LTD"]["all"]["mpjpe@400"] for v in (256, 8, "all")]
    assert errors == [58.9, 61.3, 63.5]
    assert PROTOCOLS["h36m-256"].terms[1].name == "running"
    assert find_rows("h36m-256", term_index=1) is find_rows("h36m-256", scene="walking") is None
    assert find_rows("3dpw") is None


def test_rows_match_the_reference():
    directory = os.environ.get("MOTIONBOARD_TEST_REFERENCE")
    if not directory:
        pytest.skip("MOTIONBOARD_TEST_REFERENCE names no directory with field-single-person.md")
    text = Path(directory, "field-single-person.md").read_text()
    expected = {
        (f"h36m-{variant}", method): row
        for method, variant, row in re.findall(r"(?m)^\|([\w-]+)\|(256|8|all)\|([\d. ]+)\|", text)
    }
    expected["amass", "HisRep"] = re.search(r"AMASS, at the six.*?HisRep ([\d. ]+) \(", text)[1]
    assert len(expected) == 9
    for (protocol_key, method), row in expected.items():
        horizons_ms = (80, 160, 320, 400, 560, 1000)[: 4 if method == "EqMotion" else None]
        actual = get_rows(protocol_key).results[method]["all"]
        assert [f"{actual[f'mpjpe@{ms}']:.1f}" for ms in horizons_ms] == row.split()[
            : len(horizons_ms)
        ]
