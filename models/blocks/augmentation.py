"""Random augmentation of training windows, drawn from the seeded generator of torch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from motionboard.models.blocks.body import Body, build_yaw_rotation, rotate_motion

_SPEED_RANGE = 0.2
_REVERSAL_PROBABILITY = 0.2
_SCALE_RANGE = 0.1
_BONE_LENGTH_RANGE = 0.11
_AMPLITUDE_RANGE = 0.2
_HEADING_JITTER_RADIANS = 0.2
_TILT_RADIANS = 0.085


def apply_random_rotation_and_flip(windows: Tensor, rotation_probability: float = 1) -> Tensor:
    """Rotate each of (windows, frames, joints, 3) about the z axis, and flip x and y at random.

    As in HumanMAC and BeLFusion, a flip does not swap the indices of left and right joints.
    """
    random_values = torch.rand(len(windows), 4, device=windows.device)
    uniform, turn_fraction, flips = random_values.split([1, 1, 2], dim=1)
    angles = 2 * math.pi * turn_fraction * (uniform < rotation_probability)
    rotations = torch.cat([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], dim=1)
    transforms = rotations.view(-1, 1, 2, 2) * torch.where(flips < 0.5, -1, 1).view(-1, 1, 1, 2)
    return torch.cat([windows[..., :2] @ transforms, windows[..., 2:]], dim=-1)


def augment_scenes(
    windows: Tensor,
    frames: int,
    body: Body,
    posture_radians: float = 0,
    *,
    has_fixed_pelvis: bool = False,
) -> Tensor:
    """Crop `frames` frames of (windows, persons, frames, joints, 3) and randomize them.

    Speed, time direction, bones, amplitude, mirroring and scale vary. The persons of a window stay
    synchronized. The presets with a fixed pelvis give all subjects the same bone lengths, so there
    the pelvis's tilt varies instead of any size.
    """
    motion = _resample_time(windows, frames)
    motion = vary_bones(motion, body, posture_radians, resize=not has_fixed_pelvis)
    motion = mirror_at_random(vary_amplitude(motion), body)
    return _tilt_at_random(motion) if has_fixed_pelvis else _vary_scale(motion)


def _sample_factors(windows: Tensor, max_deviation: float, *shape: int) -> Tensor:
    """Return uniform factors around 1, with `shape` for each of `windows`."""
    return 1 + max_deviation * (2 * torch.rand(len(windows), *shape, device=windows.device) - 1)


def vary_bones(motion: Tensor, body: Body, radians: float, *, resize: bool = True) -> Tensor:
    """Turn each bone by about `radians` and, with `resize`, scale it, in all frames alike."""
    lengths, directions = body.bones(motion)
    if radians:
        directions = normalize(directions + radians * torch.randn_like(motion[:, :, :1]), dim=-1)
    if resize:
        stretch = _sample_factors(motion, _BONE_LENGTH_RANGE, *motion[0, :, :1].shape)
        # Mirroring preserves z, so left and right bones get the same factor.
        lengths = lengths * (stretch + body.mirror_motion(stretch))[..., 2] / 2
    return body.select_root(motion) + body.bones.build_pose(lengths, directions)


def _vary_scale(motion: Tensor) -> Tensor:
    """Scale each window as a whole, and along each axis."""
    factors = _sample_factors(motion, _SCALE_RANGE, 1, 1, 1, 1)
    return motion * (factors * _sample_factors(motion, _SCALE_RANGE, 1, 1, 1, 3))


def _tilt_at_random(motion: Tensor) -> Tensor:
    """Rotate each window slightly about the origin, around a random axis."""
    noise = _TILT_RADIANS / math.sqrt(2) * torch.randn(len(motion), 1, 3, 3, device=motion.device)
    generator = noise - noise.mT
    # The exponential's series to the second order is accurate to a thousandth at these angles.
    rotations = torch.eye(3, device=motion.device) + generator + generator @ generator / 2
    return rotate_motion(motion, rotations)


def vary_amplitude(motion: Tensor) -> Tensor:
    amplitudes = _sample_factors(motion, _AMPLITUDE_RANGE, motion.shape[1], 1, 1, 1)
    return motion.mean(dim=2, keepdim=True).lerp(motion, amplitudes)


def mirror_at_random(motion: Tensor, body: Body) -> Tensor:
    is_mirrored = torch.rand(len(motion), 1, 1, 1, 1, device=motion.device) < 0.5
    return torch.where(is_mirrored, body.mirror_motion(motion), motion)


def jitter_heading(heading: Tensor, max_radians: float = _HEADING_JITTER_RADIANS) -> Tensor:
    angles = max_radians * (2 * torch.rand_like(heading[..., 0, 0]) - 1)
    return heading @ build_yaw_rotation(angles.cos(), angles.sin())


def sample_times(last: Tensor, frames: Tensor, length: int, *, reversible: bool = True) -> Tensor:
    """Place windows of `length` frames at a random start and speed between frames 0 and `last`.

    `last` is (windows, 1). Return the fractional source frames of their `frames`.
    """
    speeds = _sample_factors(last, _SPEED_RANGE, 1).minimum(last / (length - 1))
    times = speeds * frames + torch.rand_like(speeds) * (last - speeds * (length - 1))
    if not reversible:
        return times
    return torch.where(torch.rand_like(speeds) < _REVERSAL_PROBABILITY, last - times, times)


def _resample_time(windows: Tensor, frames: int) -> Tensor:
    last, device = windows.shape[2] - 1, windows.device
    lasts = torch.full((len(windows), 1), last, device=device)
    times = sample_times(lasts, torch.arange(frames, device=device), frames)
    # Use Catmull-Rom splines, since linear interpolation would add spurious accelerations.
    distances = (times[..., None] - torch.arange(last + 1, device=device)).abs()
    near = (1.5 * distances - 2.5) * distances**2 + 1
    far = ((2.5 - 0.5 * distances) * distances - 4) * distances + 2
    weights = torch.where(distances < 1, near, far * (distances < 2))
    weights = weights / weights.sum(dim=-1, keepdim=True)
    return torch.unflatten(weights[:, None] @ windows.flatten(-2), -1, (-1, 3))
