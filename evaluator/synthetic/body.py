"""Converts a track to joint positions: footsteps first, then a rigid skeleton above them.

Body axes are x forward, y left, z up. Lengths are metres for a person 1.75 m tall, times `scale`.
"""

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.synthetic.behaviour import Track
from motionboard.evaluator.synthetic.signals import (
    FPS,
    Floats,
    ease_in_out,
    generate_noise,
    smooth_signal,
)

THIGH, SHIN, UPPER_ARM, FOREARM = 0.41, 0.44, 0.29, 0.25
HEEL_HEIGHT = 0.05
SIDES = (-1, 1)  # The sign of y on the right and on the left.


def animate_track(track: Track, rng: np.random.Generator) -> Floats:
    """Return one person's joints, (frames, 20, 3)."""
    pose, frames = track.pose, len(track.heading)
    scale = rng.uniform(0.9, 1.08)
    forward = np.exp(1j * track.heading)
    speed = np.abs(np.gradient(track.position)) * FPS
    noise = generate_noise(rng, frames, 11, 0.35).T
    joints = np.empty((frames, 20, 3))

    feet, lifts = _generate_footsteps(track, speed, scale, rng)
    stride = smooth_signal(((feet[1] - feet[0]) / forward).real, 0.25)  # The left foot's lead.
    # This is positive while the left foot bears the weight.
    weight_shift = smooth_signal(lifts[0] - lifts[1], 0.5)
    offset = 0.01 * noise[0] - 0.4 * pose.crouch + 1j * (0.015 * noise[1] + 0.2 * weight_shift)
    centre = track.position + forward * offset
    pelvis = _build_rotations(track.heading - 0.15 * stride + 0.03 * noise[2], 0.0, 0.02 * noise[1])

    # The pelvis is as high as both legs allow, so its height oscillates with the steps.
    leg_length = 0.995 * scale * (THIGH + SHIN)
    hips = [pelvis @ (0.0, 0.09 * sign * scale, -0.08 * scale) for sign in SIDES]
    max_height = np.full(frames, np.inf)
    for sign, hip, foot, lift, heel in zip(SIDES, hips, feet, lifts, (16, 19), strict=True):
        foot = foot + 1j * sign * forward * pose.stance_offset
        joints[:, heel] = _build_points(foot, HEEL_HEIGHT * scale + lift + pose.jump_height)
        reach = np.minimum(np.abs(centre + hip[:, 0] + 1j * hip[:, 1] - foot), 0.65 * leg_length)
        max_height = np.minimum(
            max_height, joints[:, heel, 2] + np.sqrt(leg_length**2 - reach**2) - hip[:, 2]
        )
    pelvis_drop = 0.003 + 0.007 * speed + scale * pose.crouch
    joints[:, 13] = _build_points(centre, smooth_signal(max_height - pelvis_drop, 0.2))
    for sign, hip, index in zip(SIDES, hips, (14, 17), strict=True):
        joints[:, index] = joints[:, 13] + hip
        knee_direction = pelvis @ (1.0, 0.15 * sign, 0.0)
        _bend_limb(joints[:, index : index + 3], knee_direction, scale * THIGH, scale * SHIN)

    yaw = track.heading + pose.twist + 0.1 * stride + 0.06 * noise[3]
    lean = pose.lean + rng.uniform(-0.02, 0.05) + 0.04 * speed + 0.025 * noise[4]
    tilt = pose.tilt + 0.02 * noise[5]
    for index, length, fraction in ((12, 0.1, 0.6), (11, 0.12, 0.8), (10, 0.12, 1.0)):
        chest = _build_rotations(yaw, fraction * lean, fraction * tilt)
        joints[:, index] = joints[:, index + 1] + scale * length * chest[:, :, 2]
    joints[:, 1] = joints[:, 10] + scale * 0.14 * chest[:, :, 2]
    head = _build_rotations(
        yaw + 0.3 * noise[6], 0.5 * lean + 0.2 + 0.08 * noise[7], tilt + 0.05 * noise[8]
    )
    joints[:, 0] = joints[:, 1] + scale * 0.14 * head[:, :, 2]

    arm_noise = generate_noise(rng, frames, 8, 0.7).reshape(-1, 2, 4)
    arms = pose.arms + arm_noise * (0.035, 0.018, 0.07, 0.05)
    swing_amplitude = rng.uniform(0.5, 0.8)
    for side, (sign, index) in enumerate(zip(SIDES, (2, 6), strict=True)):
        # Both joints are fixed to the neck, so bone lengths also hold without the clavicle.
        joints[:, index] = joints[:, 1] + scale * (chest @ (0.02, 0.04 * sign, -0.03))
        joints[:, index + 1] = joints[:, 1] + scale * (chest @ (0.0, 0.17 * sign, -0.05))
        raised, spread, inward, elbow = arms[:, side].T
        swing_weight = 1 - ease_in_out(elbow - 0.7)  # A bent arm does not swing.
        swing = -sign * swing_amplitude * stride * swing_weight * (1 + 0.15 * noise[9 + side])
        elbow = np.clip(elbow + 0.12 * speed * swing_weight + 0.6 * swing, 0.05, 2.6)
        upper_arm = chest @ _build_rotations(0.0, -raised - swing, sign * spread)
        forearm = _build_points(np.sin(elbow) * np.exp(-1j * sign * inward), -np.cos(elbow))
        joints[:, index + 2] = joints[:, index + 1] - scale * UPPER_ARM * upper_arm[:, :, 2]
        forearm = np.einsum("fij,fj->fi", upper_arm, forearm)
        joints[:, index + 3] = joints[:, index + 2] + scale * FOREARM * forearm

    elbow_direction = joints[:, 4] - (joints[:, 3] + joints[:, 5]) / 2
    joints[:, 5] += pose.grip_weight[:, None] * (pose.grip_point - joints[:, 5])
    gripping = pose.grip_weight > 0
    arm = joints[gripping, 3:6]
    _bend_limb(arm, elbow_direction[gripping], scale * UPPER_ARM, scale * FOREARM)
    joints[gripping, 3:6] = arm
    return joints


def _generate_footsteps(
    track: Track, speed: Floats, scale: float, rng: np.random.Generator
) -> tuple[NDArray[np.complex128], Floats]:
    """Return each heel's floor position and lift height in metres, both (2, frames)."""
    frames = len(speed)
    half_stance = scale * (0.06 + 0.06 * (1 - ease_in_out(speed))) * 1j * np.exp(1j * track.heading)
    rest_positions = track.position + np.outer(SIDES, half_stance)
    feet, lifts = rest_positions[:, :1].repeat(frames, axis=1), np.zeros((2, frames))
    planted, landing_frames = feet[:, 0].copy(), [0, 0]
    frame, side = 0, 0
    while frame < frames:
        step_speed = speed[min(frame + 20, frames - 1)]
        duration = round(FPS * scale**0.5 * (0.68 - 0.125 * step_speed) * rng.uniform(0.95, 1.05))
        # The target is the rest position partway through the next stance phase.
        targets = rest_positions[:, min(frame + round(1.45 * duration), frames - 1)]
        lengths = np.abs(targets - planted)
        if lengths[side] < 0.07:
            frame, side = frame + 4, 1 - side
            continue
        if step_speed < 0.5:
            duration = round(duration * (0.65 + 0.7 * step_speed))  # Short steps take less time.
        stop = min(frame + duration, frames)
        feet[side, landing_frames[side] : frame] = planted[side]
        progress = ease_in_out(np.arange(stop - frame) / duration)
        feet[side, frame:stop] = planted[side] + (targets[side] - planted[side]) * progress
        # The heel lifts before the foot moves, and is highest early in the swing phase.
        lift_start = max(frame - duration // 3, 0)
        lift_phase = (np.arange(lift_start, stop) - lift_start) / (frame + duration - lift_start)
        lift_height = 0.025 + 0.1 * lengths[side]
        lifts[side, lift_start:stop] += lift_height * np.sin(np.pi * lift_phase**0.85) ** 2
        planted[side], landing_frames[side] = targets[side], stop
        frame, side = stop, 1 - side
    for side in range(2):
        feet[side, landing_frames[side] :] = planted[side]
    return np.stack([smooth_signal(foot, 0.08) for foot in feet]), lifts


def _bend_limb(limb: Floats, direction: Floats, upper: float, lower: float) -> None:
    """Solve two-bone inverse kinematics in place for `limb`, (frames, 3, 3).

    The middle joint bends toward `direction`. The end is clamped to the reach `upper + lower`.
    """
    axis = limb[:, 2] - limb[:, 0]
    distance = np.linalg.norm(axis, axis=1, keepdims=True)
    axis /= distance
    distance = np.minimum(distance, 0.999 * (upper + lower))
    outward = direction - axis * np.sum(direction * axis, axis=1, keepdims=True)
    outward /= np.linalg.norm(outward, axis=1, keepdims=True)
    along = (distance**2 + upper**2 - lower**2) / (2 * distance)
    limb[:, 1] = limb[:, 0] + along * axis + np.sqrt(upper**2 - along**2) * outward
    limb[:, 2] = limb[:, 0] + distance * axis


def _build_points(floor: NDArray[np.complex128], height: Floats) -> Floats:
    return np.stack([floor.real, floor.imag, height], axis=-1)


def _build_rotations(yaw: Floats | float, pitch: Floats | float, roll: Floats) -> Floats:
    """Return (frames, 3, 3) matrices that roll about x, then pitch about y, then yaw about z."""
    angles = np.broadcast_arrays(yaw, pitch, roll)
    (cy, cp, cr), (sy, sp, sr) = np.cos(angles), np.sin(angles)
    rows = [
        [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
        [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
        [-sp, cp * sr, cp * cr],
    ]
    return np.array(rows).transpose(2, 0, 1)
