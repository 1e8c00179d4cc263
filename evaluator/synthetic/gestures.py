"""Generates arm and trunk gestures as joint angles over time."""

from dataclasses import dataclass

import numpy as np

from motionboard.evaluator.synthetic.signals import FPS, Floats, ease_in_out, generate_noise

RIGHT, LEFT = 0, 1
# An arm's angles in radians: raised forward, raised sideways, turned inward, elbow bend.
REST_ARM_ANGLES = (-0.05, 0.14, 0.3, 0.3)


@dataclass(frozen=True)
class GestureEvent:
    """A gesture that lasts from frame `start` until frame `stop`, exclusive."""

    gesture: str
    start: int
    stop: int
    meeting_point: complex


class Pose:
    """One person's posture in every frame, before gait is added."""

    def __init__(self, frames: int) -> None:
        self.arms = np.tile(REST_ARM_ANGLES, (frames, 2, 1))
        self.lean, self.twist, self.tilt = np.zeros((3, frames))  # radians
        self.crouch, self.jump_height, self.stance_offset = np.zeros((3, frames))  # metres
        self.grip_weight = np.zeros(frames)  # The right wrist's weight on `grip_point`, 0 to 1.
        self.grip_point = np.zeros((frames, 3))

    def keep_frames(self, span: slice) -> None:
        """Crop every channel to the frames in `span`."""
        vars(self).update({name: channel[span] for name, channel in vars(self).items()})

    def apply_gesture(self, event: GestureEvent, rng: np.random.Generator) -> None:
        """Blend the gesture of `event` into the pose, with a fade at both ends."""
        span, frames = slice(event.start, event.stop), event.stop - event.start
        time = np.arange(frames) / FPS
        weight = ease_in_out(time / 0.7) * ease_in_out(time[::-1] / 0.8)
        noise = generate_noise(rng, frames, 9, 0.9)
        warped_time = np.cumsum(np.exp(0.15 * noise[:, 8])) / FPS  # Seconds, at a varying rate.
        hand = RIGHT if rng.random() < 0.7 else LEFT

        def blend_arm(side: int, *angles: float | Floats, amount: Floats = weight) -> None:
            arm = self.arms[span, side]
            arm += amount[:, None] * (np.stack(np.broadcast_arrays(*angles), axis=-1) - arm)

        def compute_cycles(period_s: float) -> Floats:
            # The cycle count is an integer, so the exercise ends in its initial pose.
            count = max(1, time[-1] // period_s)
            return np.asarray(np.interp(warped_time, (warped_time[0], warped_time[-1]), (0, count)))

        match event.gesture:
            case "talk":
                for side in (RIGHT, LEFT):
                    emphasis = noise[:, 4 * side : 4 * side + 4] * (0.13, 0.07, 0.3, 0.27)
                    angles = np.add((0.15, 0.25, 0.15, 1.45), emphasis)
                    blend_arm(
                        side, *angles.T, amount=weight * (1 if side == hand else rng.random())
                    )
            case "listen":
                for side in (RIGHT, LEFT):  # Hands on the hips or clasped in front.
                    blend_arm(
                        side, *((-0.5, 0.6, 1.0, 1.5) if hand == LEFT else (0.1, 0.1, 0.95, 1.2))
                    )
            case "wave":
                blend_arm(hand, 0.7, 0.9, -0.9, 1.7 + 0.35 * np.sin(13 * warped_time))
            case "point":
                blend_arm(hand, 1.4 + 0.06 * noise[:, 0], rng.uniform(0.2, 0.8), 0.0, 0.2)
                self.twist[span] += weight * (0.3 if hand == LEFT else -0.3)
            case "phone":
                blend_arm(hand, 0.9, 0.15, 0.3, 2.5)
            case "handshake":
                blend_arm(RIGHT, 0.5, 0.0, 0.4, 0.9)
                self.lean[span] += 0.12 * weight
                self.grip_weight[span] = weight
                # Both partners use the unwarped `time`, so their hands move together.
                self.grip_point[span, :2] = event.meeting_point.real, event.meeting_point.imag
                self.grip_point[span, 2] = 1.12 + 0.03 * np.sin(15 * time)
            case "squats":
                depth = np.sin(np.pi * compute_cycles(1.9)) ** 2 * (0.9 + 0.06 * noise[:, 0])
                self.crouch[span] += 0.42 * depth
                self.lean[span] += 0.65 * depth
                for side in (RIGHT, LEFT):
                    blend_arm(side, 2.1, 0.1, 0.3, 0.25, amount=depth)
            case "jumping_jacks":
                cycle = compute_cycles(1.1)
                flight = np.clip((2 * cycle % 1 - 0.15) / 0.7, 0, 1)
                self.jump_height[span] += 0.07 * np.sin(np.pi * flight) ** 2
                spread = ease_in_out(np.where(cycle % 1 < 0.5, flight, 1 - flight))
                self.stance_offset[span] += 0.24 * spread
                self.crouch[span] += 0.07 * np.cos(2 * np.pi * cycle) ** 2 * weight
                for side in (RIGHT, LEFT):
                    blend_arm(side, 0.1, 0.25 + 2.4 * np.sin(np.pi * cycle) ** 2, -1.2, 0.4)
            case "boxing":
                self.crouch[span] += weight * (0.07 + 0.02 * np.sin(11 * warped_time))
                self.lean[span] += 0.15 * weight
                for side, sign in ((RIGHT, 1), (LEFT, -1)):
                    amplitude = ease_in_out(1 + noise[:, side] / 2)
                    punch = np.maximum(sign * np.sin(5 * warped_time), 0) ** 3 * amplitude
                    blend_arm(side, 0.6 + punch, 0.15, 0.35, 2.2 - 1.9 * punch)
                    self.twist[span] += 0.4 * sign * punch * weight
            case "stretch":
                self.tilt[span] += 0.4 * weight * np.sin(1.8 * warped_time)
                for side in (RIGHT, LEFT):
                    blend_arm(side, 0.1, 2.6, -1.3, 0.6)
            case _:
                raise ValueError(f"unknown gesture {event.gesture!r}")
