"""Finds protocol families, dataset presets and protocols by name."""

from collections.abc import Iterable

from motionboard.evaluator.family import DatasetPreset, ProtocolFamily
from motionboard.evaluator.multi_person import presets as multi_person
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.single_person import presets as single_person
from motionboard.evaluator.stochastic import presets as stochastic

FAMILIES: dict[str, ProtocolFamily] = {}
PRESETS: dict[str, DatasetPreset] = {}
PROTOCOLS: dict[str, Protocol] = {}


def register_presets(*presets: DatasetPreset) -> None:
    """Register each preset, its protocol and that protocol's family."""
    for preset in presets:
        PRESETS[preset.name] = preset
        PROTOCOLS[preset.protocol.key] = preset.protocol
        FAMILIES[preset.protocol.family.name] = preset.protocol.family


register_presets(*multi_person.PRESETS, *stochastic.PRESETS, *single_person.PRESETS)


def get_protocol(spec: str) -> Protocol:
    """Return the protocol whose `Protocol.spec` is `spec`."""
    from motionboard.evaluator.custom.protocol import parse_protocol_definition

    return PROTOCOLS.get(spec) or parse_protocol_definition(spec)


def find_compatible_protocol(protocol: Protocol) -> Protocol | None:
    """Return the built-in protocol whose published models accept the windows of `protocol`."""
    if not protocol.definition:
        return protocol
    others = _list_family_protocols(protocol)
    return next((other for other in others if not _list_mismatches(protocol, other)), None)


def describe_incompatibility(protocol: Protocol, published: Iterable[Protocol]) -> str:
    """Explain why models for the `published` protocols do not accept the windows of `protocol`."""
    sentences = dict.fromkeys(
        f"Models for {other.dataset} need {'; '.join(mismatches)}."
        for other in published
        if other.family == protocol.family and (mismatches := _list_mismatches(protocol, other))
    )
    return " ".join(sentences)


def _list_family_protocols(protocol: Protocol) -> list[Protocol]:
    return [other for other in PROTOCOLS.values() if other.family == protocol.family]


def _list_mismatches(actual: Protocol, expected: Protocol) -> list[str]:
    actual_skeleton, expected_skeleton = actual.skeleton, expected.skeleton
    counts = {
        "joints": (len(actual_skeleton.joints), len(expected_skeleton.joints)),
        "frames a second": (actual.rate, expected.rate),
        "observed frames": (actual.observed, expected.observed),
        "predicted frames": (actual.step, expected.step),
    }
    mismatches = [f"{b:g} {label}, not {a:g}" for label, (a, b) in counts.items() if a != b]
    trees = [
        (skeleton.root, sorted(map(sorted, skeleton.bones)))
        for skeleton in (actual_skeleton, expected_skeleton)
    ]
    if len(actual_skeleton.joints) == len(expected_skeleton.joints) and trees[0] != trees[1]:
        mismatches.append("that dataset's order of joints, bones and root")
    return mismatches
