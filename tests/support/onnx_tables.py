"""Caches the constant tables that torch builds for each ONNX export."""

from functools import cache
from unittest.mock import patch

import pytest


@pytest.fixture(scope="session")
def cached_onnx_tables():
    """Build torch's tables of operators once. They take most of a small export."""
    # Imported here, since only the workers that export need the exporter.
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    get_registry = staticmethod(cache(ONNXRegistry.from_torchlib))
    register_operators = cache(utils._materialize_cpp_cia_ops)
    with (
        patch.object(ONNXRegistry, "from_torchlib", get_registry),
        patch.object(utils, "_materialize_cpp_cia_ops", register_operators),
    ):
        yield
