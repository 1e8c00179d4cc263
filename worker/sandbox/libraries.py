"""The libraries that a worker offers to code packages."""

from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version

from motionboard.evaluator.errors import MotionboardError

_STANDARD_LIBRARIES = (
    *("numpy", "scipy", "torch", "einops", "safetensors", "tqdm"),
    # Research code keeps its hyperparameters in these.
    *("easydict", "pyyaml"),
)


def list_library_versions(added_names: Iterable[str]) -> dict[str, str]:
    """Return the versions of the standard libraries and of the distributions `added_names`."""
    try:
        return {name: version(name) for name in (*_STANDARD_LIBRARIES, *added_names)}
    except PackageNotFoundError as error:
        raise MotionboardError(
            f"MOTIONBOARD_CODE_LIBRARIES names {error.name}, which is not installed. Install it "
            "into this worker's environment with pip."
        ) from None
