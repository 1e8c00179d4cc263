"""Losses on samples of shape (windows, samples, frames, joints, 3)."""

from collections.abc import Mapping

import torch
from torch import Tensor


def sum_weighted_losses(terms: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """Sum `terms`, each multiplied by `weights["NAME_weight"]`."""
    return torch.stack([weights[f"{name}_weight"] * terms[name] for name in terms]).sum()


def compute_squared_errors(motion: Tensor, true_motion: Tensor) -> Tensor:
    """Return squared errors summed over frames and coordinates."""
    return (motion - true_motion).square().sum(dim=(-3, -2, -1))


def compute_jump_loss(observed: Tensor, future: Tensor) -> Tensor:
    """Return the mean squared displacement from the last observed to the first future pose."""
    return compute_squared_errors(future[:, :1], observed[:, -1:]).mean()


def find_nearest_samples(
    samples: Tensor, futures: Tensor, excluded: Tensor | None = None
) -> Tensor:
    """Return the index of each future's nearest sample, skipping its window's `excluded` index."""
    distances = torch.cdist(futures.flatten(2), samples.detach().flatten(2))
    if excluded is not None:
        distances.scatter_(2, excluded[..., None].expand(-1, futures.shape[1], 1), torch.inf)
    return distances.argmin(dim=2)


def compute_selected_errors(samples: Tensor, indices: Tensor, futures: Tensor) -> Tensor:
    """Return the (windows, futures) errors of the samples at `indices`, which get the gradient."""
    selected = samples.gather(1, indices[..., None, None, None].expand_as(futures))
    return compute_squared_errors(selected, futures)


def compute_diversity_loss(sets: Tensor, scale: float) -> Tensor:
    """Return the mean of exp(-L1 distance / scale) over the pairs in (..., samples, values)."""
    count = sets.shape[-2]
    similarity = (-torch.cdist(sets, sets, p=1) / scale).exp()
    # Remove the diagonal, where the similarity is one.
    return (count * similarity.mean() - 1) / (count - 1)


def compute_best_sample_error(samples: Tensor, future: Tensor) -> Tensor:
    """Return the mean over windows of the nearest sample's squared error."""
    nearest = find_nearest_samples(samples, future[:, None])
    return compute_selected_errors(samples, nearest, future[:, None]).mean()


def compute_pair_distances(samples: Tensor) -> Tensor:
    """Return the L2 distances between the samples of each window, as (windows, pairs)."""
    # Subtract the mean, since a common offset costs `torch.cdist` precision.
    centred = (samples - samples.detach().mean(dim=1, keepdim=True)).flatten(2)
    first, second = torch.triu_indices(samples.shape[1], samples.shape[1], 1, device=samples.device)
    return torch.cdist(centred, centred)[:, first, second]


def compute_final_distance(samples: Tensor, future: Tensor) -> Tensor:
    """Return the mean L2 error of the samples' last poses, without a gradient."""
    errors = samples.detach()[:, :, -1] - future[:, None, -1]
    distance: Tensor = errors.flatten(2).norm(dim=2).mean()
    return distance
