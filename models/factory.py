"""Builds the network of a registered model."""

from importlib import import_module

from motionboard.evaluator.protocol import Protocol
from motionboard.models.network import Network
from motionboard.models.registry import ModelSpec
from motionboard.models.settings import Hyperparameters


def import_network_class(model: ModelSpec) -> type[Network]:
    module, name = str(model.network).split(":")
    network_class: type[Network] = getattr(
        import_module(f"motionboard.models.baselines.{module}"), name
    )
    return network_class


def build_network(
    model: ModelSpec,
    hyperparameters: Hyperparameters | None = None,
    protocol: Protocol | None = None,
) -> Network:
    """Build an untrained network. `protocol` defaults to the model's first protocol."""
    protocol = (model.find_network_protocol(protocol) if protocol else None) or model.protocols[0]
    hyperparameters = hyperparameters or model.merge_hyperparameters({}, protocol)
    return import_network_class(model)(hyperparameters, protocol)
