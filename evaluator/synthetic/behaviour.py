"""Simulates each person's path, meetings and gesture schedule.

Floor positions are complex numbers, x + iy, in metres. The simulation takes one step every
`STEP_FRAMES` frames and is interpolated to the frame rate, which keeps the Python loop short.
"""

import cmath
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from motionboard.evaluator.synthetic.gestures import GestureEvent, Pose
from motionboard.evaluator.synthetic.signals import FPS, Floats, smooth_signal

STEP_FRAMES = 15
TIME_STEP_S = STEP_FRAMES / FPS
MIN_DISTANCE_M = 0.75  # The minimum distance between two pelvises.
CONVERSATION_GESTURES = ("talk", "talk", "talk", "listen", "listen", "point")
EXERCISE_GESTURES = ("squats", "jumping_jacks", "boxing", "stretch")


@dataclass(frozen=True)
class SceneConfig:
    radius_m: float
    speed_m_per_s: float
    meet_probability: float
    pause_probability: float
    """The probability that an agent without a group stops at its goal."""
    pause_seconds: float
    idle_gestures: tuple[str, ...]


SCENES = {
    "park": SceneConfig(4.5, 1.0, 0.4, 0.3, 5.0, ("point", "stretch", "phone")),
    "street": SceneConfig(6.5, 1.4, 0.12, 0.1, 3.5, ("phone", "wave", "point")),
    "indoor": SceneConfig(2.3, 0.75, 0.85, 0.8, 10.0, ("phone", "listen")),
    "special_locations": SceneConfig(3.2, 1.0, 0.08, 1.0, 12.0, EXERCISE_GESTURES),
    "complex_crowd": SceneConfig(5.5, 1.15, 0.35, 0.45, 6.0, ("phone", "wave", *EXERCISE_GESTURES)),
}


@dataclass(frozen=True)
class Track:
    """One person's floor position, heading in radians and pose in each frame."""

    position: NDArray[np.complex128]
    heading: Floats
    pose: Pose


@dataclass(eq=False)
class Agent:
    position: complex
    goal: complex
    heading: float
    speed: float = 0.0
    velocity: complex = 0j
    gaze_target: complex = 0j  # The point to face at the goal.
    group: list[Agent] = field(default_factory=list)
    stops_at_goal: bool = False
    has_arrived: bool = False
    plan_end_frame: int = 0
    events: list[GestureEvent] = field(default_factory=list)

    def move(self, agents: list[Agent]) -> None:
        """Advance one time step toward the goal, avoiding the other `agents`."""
        if self.has_arrived:
            self.velocity = 0j
        else:
            to_goal = self.goal - self.position
            desired_velocity = cmath.rect(min(self.speed, 1.5 * abs(to_goal)), cmath.phase(to_goal))
            others = [other for other in agents if other is not self]
            for other in others:
                offset = self.position + 0.5 * (self.velocity - other.velocity) - other.position
                closeness = max(0.0, 1 - abs(offset) / 1.5) * min(1.0, abs(to_goal)) ** 2
                # All agents pass on the same side, which prevents head-on deadlocks.
                desired_velocity += cmath.rect(self.speed * closeness, cmath.phase(offset) + 0.9)
            # Limit the speed until the agent has turned, so it does not walk backwards.
            direction = cmath.phase(desired_velocity)
            limit = self.speed * (0.6 + 0.4 * math.cos(direction - self.heading))
            change = cmath.rect(min(abs(desired_velocity), limit), direction) - self.velocity
            self.velocity += change * min(0.6, 1.4 * TIME_STEP_S / (abs(change) + 1e-9))
            for other in others:
                offset = self.position + self.velocity * TIME_STEP_S - other.position
                overlap = max(0.0, MIN_DISTANCE_M - abs(offset))
                self.velocity += cmath.rect(overlap / TIME_STEP_S, cmath.phase(offset))
            self.position += self.velocity * TIME_STEP_S
        arriving = self.has_arrived or (self.stops_at_goal and abs(self.goal - self.position) < 0.4)
        facing = self.gaze_target - self.position if arriving else self.velocity
        turn = cmath.phase(facing * cmath.rect(1, -self.heading))
        self.heading += max(-2.2 * TIME_STEP_S, min(2.2 * TIME_STEP_S, 0.7 * turn))


def simulate_scene(
    scene: SceneConfig, persons: int, frames: int, rng: np.random.Generator
) -> list[Track]:
    """Simulate `scene` for `frames` frames, and return one track for each of `persons`."""
    radius = max(0.6 * scene.radius_m, 0.2 * persons)
    angles = 2 * np.pi * (np.arange(persons) / persons + rng.random())
    agents = [Agent(cmath.rect(radius, angle), 0j, angle + np.pi) for angle in angles.tolist()]
    # Discard a warm-up period, so the recording does not start at the initial positions.
    first = int(rng.integers(2 * FPS, 12 * FPS))
    last = first + frames
    steps = range(0, last + STEP_FRAMES, STEP_FRAMES)
    history = []
    for frame in steps:
        for agent in agents:
            if frame >= agent.plan_end_frame:
                _assign_goal(agent, agents, scene, frame, rng)
            if not agent.stops_at_goal:
                if abs(agent.goal - agent.position) < 1.0:
                    agent.plan_end_frame = frame
            elif not agent.has_arrived and all(
                abs(member.goal - member.position) < 0.1 for member in agent.group
            ):
                _start_pause(agent.group, scene, frame, rng)
            agent.move(agents)
        history.append([(agent.position, agent.heading) for agent in agents])

    tracks = []
    for agent, states in zip(agents, np.array(history).transpose(1, 2, 0), strict=True):
        position, heading = (
            smooth_signal(np.interp(np.arange(first, last), steps, state), 0.6) for state in states
        )
        events = [event for event in agent.events if event.stop > first and event.start < last]
        pose = Pose(max([last, *(event.stop for event in events)]))
        for event in events:
            pose.apply_gesture(event, rng)
        pose.keep_frames(slice(first, last))
        tracks.append(Track(position, heading.real, pose))
    return tracks


def _assign_goal(
    agent: Agent, agents: list[Agent], scene: SceneConfig, frame: int, rng: np.random.Generator
) -> None:
    """Give `agent` a new goal, which up to two available agents may share as a group."""
    group = [agent]
    for other in agents:
        is_walking_alone = len(other.group) == 1 and not other.has_arrived
        is_available = other is not agent and (is_walking_alone or frame >= other.plan_end_frame)
        if is_available and len(group) < 3 and rng.random() < scene.meet_probability / len(group):
            group.append(other)
    stops_at_goal = len(group) > 1 or rng.random() < scene.pause_probability
    centroid = sum(member.position for member in group) / len(group)
    candidates = scene.radius_m * np.sqrt(rng.random(12)) * np.exp(2j * np.pi * rng.random(12))
    other_goals = [other.goal for other in agents if other not in group]
    clearance = np.abs(candidates[:, None] - other_goals).min(axis=1, initial=2.0)
    # Prefer a near goal for a pause and a far one otherwise. Clearance has the largest weight.
    preferred_distance = 1.5 if stops_at_goal else 1.2 * scene.radius_m
    distance_error = np.abs(candidates - centroid) - preferred_distance
    destination = complex(candidates[np.argmax(10 * clearance - np.abs(distance_error))])

    # Arrange the members around the destination by bearing, so their paths do not cross.
    group.sort(key=lambda member: cmath.phase(member.position - centroid))
    bearing = cmath.phase(group[0].position - centroid)
    radius = (0.0, 0.46, 0.66)[len(group) - 1]
    for index, member in enumerate(group):
        member.goal = destination + cmath.rect(radius, bearing + 2 * np.pi * index / len(group))
        member.gaze_target = destination if len(group) > 1 else 0j
        member.speed = scene.speed_m_per_s * rng.uniform(0.85, 1.15)
        member.group, member.stops_at_goal, member.has_arrived = group, stops_at_goal, False
        member.plan_end_frame = frame + 14 * FPS  # The timeout for a blocked path.
        hands_free = not member.events or member.events[-1].stop <= frame
        if len(group) > 1 and hands_free and rng.random() < 0.4:
            member.events.append(GestureEvent("wave", frame + FPS, frame + 3 * FPS, destination))


def _start_pause(
    group: list[Agent], scene: SceneConfig, frame: int, rng: np.random.Generator
) -> None:
    """Schedule the gestures of `group`, which reaches its goal at `frame`."""
    end_frame = frame + int(scene.pause_seconds * rng.uniform(0.8, 1.5) * FPS)
    shakes_hands = len(group) == 2 and rng.random() < 0.6
    centroid = sum(member.position for member in group) / len(group)
    gestures = CONVERSATION_GESTURES if len(group) > 1 else scene.idle_gestures
    for member in group:
        member.has_arrived, member.plan_end_frame = True, end_frame
        start = frame + (FPS // 3 if len(group) > 1 else FPS)  # Let the last step finish.
        if shakes_hands:
            # Each wrist stops half a hand length before the centroid.
            wrist = centroid + 0.12 * (member.position - centroid)
            member.events.append(GestureEvent("handshake", start, start + 3 * FPS, wrist))
            start += 5 * FPS // 2
        while end_frame - start > 1.5 * FPS:
            stop = min(end_frame, start + int(rng.uniform(2.5, 5.5) * FPS))
            gesture = gestures[rng.integers(len(gestures))]
            member.events.append(GestureEvent(gesture, start, stop, centroid))
            start = stop + int(rng.integers(FPS // 3))
