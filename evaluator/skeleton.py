"""A skeleton's joints, and the properties of them that metrics and charts use."""

import re
from dataclasses import dataclass
from typing import NamedTuple

NO_JOINT = -1

_SIDES = {
    1: re.compile(r"(?i:left|(^|[ _.-])l([ _.-]|$))|^[Ll](?=[A-Z][a-z])"),
    -1: re.compile(r"(?i:right|(^|[ _.-])r([ _.-]|$))|^[Rr](?=[A-Z][a-z])"),
}


class Joint(NamedTuple):
    name: str
    parent: int
    """The index of the parent joint, or `NO_JOINT`."""
    layout_2d: tuple[float, float]
    """The horizontal and vertical position in metres, in a front view of the person."""

    @property
    def side(self) -> int:
        """1 if the name marks the person's left, -1 if the right, and otherwise 0."""
        return sum(side for side, pattern in _SIDES.items() if pattern.search(self.name))


class FixedJoint(NamedTuple):
    """A joint that never moves, which the arrays omit and only the viewer draws."""

    position: tuple[float, float, float]
    child: int
    """The index of the joint that is attached to it, whose `parent` is `NO_JOINT`."""


@dataclass(frozen=True, eq=False)
class Skeleton:
    joints: tuple[Joint, ...]
    root: int
    head: int = NO_JOINT
    feet: tuple[int, ...] = ()
    trunk: tuple[int, ...] = ()
    joint_weights: tuple[float, ...] = ()
    """Each joint's weight in MPJPE. The default is a plain mean."""
    fixed_joints: tuple[FixedJoint, ...] = ()
    """The first is the parent of the others."""
    has_fixed_pelvis: bool = False
    """Whether poses are given in the pelvis's frame, which then neither moves nor turns."""

    @property
    def root_title(self) -> str:
        return "pelvis" if self.joints[self.root].name.lower() == "pelvis" else "root joint"

    @property
    def has_sides(self) -> bool:
        return {joint.side for joint in self.joints} >= {1, -1}

    @property
    def parents(self) -> list[int]:
        return [joint.parent for joint in self.joints]

    @property
    def bones(self) -> list[tuple[int, int]]:
        return [(joint, parent) for joint, parent in enumerate(self.parents) if parent >= 0]

    @property
    def parents_from_root(self) -> list[int]:
        """The parents with the tree re-rooted at the root joint, which is its own parent.

        In a skeleton of several trees, the other trees are attached to the root.
        """
        parents, child, joint = self.parents, self.root, self.root
        while joint != NO_JOINT:
            parents[joint], child, joint = child, joint, parents[joint]
        return [self.root if parent == NO_JOINT else parent for parent in parents]

    @property
    def drawn_parents(self) -> list[int]:
        """The parents of the joints, followed by those of the `fixed_joints`."""
        parents, first = self.parents, len(self.joints)
        for index, fixed in enumerate(self.fixed_joints, first):
            parents[fixed.child] = index
            parents.append(NO_JOINT if index == first else first)
        return parents

    @property
    def mirror_indices(self) -> list[int] | None:
        """The index of each joint's mirror image, or None unless the two sides are symmetric."""
        stems = [
            (joint.side, _SIDES[joint.side].sub("", joint.name) if joint.side else joint.name)
            for joint in self.joints
        ]
        indices = {stem: index for index, stem in enumerate(stems)}
        mirrors = [indices.get((-side, stem), NO_JOINT) for side, stem in stems]
        if not self.has_sides or sorted(mirrors) != list(range(len(mirrors))):
            return None
        parents = self.parents_from_root
        is_symmetric = [parents[mirror] for mirror in mirrors] == [
            mirrors[parent] for parent in parents
        ]
        return mirrors if is_symmetric else None
