"""Decides whether an import is sealed, which means that no test input contains ground truth."""

from motionboard.evaluator.benchmark import Benchmark, Origin
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.protocol import Protocol


def resolve_sealed(
    requested: bool | None, *, origin: Origin, has_private: bool, note: Note
) -> bool:
    """Return whether to seal an import, where `requested` is None if the user did not choose.

    Only the official dataset is unsealed by default. Private recordings seal the whole benchmark,
    because public and private windows share one inputs file and must be indistinguishable in it.
    """
    sealed = origin != "official" if requested is None else requested
    if has_private and not sealed:
        overridden = "--official" if requested is None else "--no-sealed or sealed = false"
        note(
            f"Private recordings are always sealed, so this import is sealed despite {overridden}."
        )
    return sealed or has_private


def compute_sealed_stride(protocol: Protocol) -> int:
    """Return the test stride, in frames, that leaves a gap of one future between windows."""
    return protocol.observed + 2 * protocol.future


def suggest_official(protocol: Protocol, note: Note) -> None:
    """Report that files imported without --official have the counts of the real dataset."""
    note(
        f"These files have the counts of the real {protocol.dataset}. If that is what they are, "
        "import them with --official under another --name, to compare with published results."
    )


def describe_sealing(benchmark: Benchmark) -> str:
    """Return whether `benchmark` is sealed and what follows from that, for the user."""
    if benchmark.sealed:
        return (
            "Sealed: no test input contains ground truth. Test windows do not overlap, are "
            "shuffled and have opaque ids, so scores are not comparable with those on the "
            "published windows."
        )
    return (
        "Not sealed: test windows may overlap, as the published ones do, so inputs contain other "
        "windows' futures. Every entry is screened for that leak. A competition needs a sealed "
        "import, which is the default except with --official."
    )
