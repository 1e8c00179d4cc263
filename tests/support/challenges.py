"""A benchmark with private recordings, and entries with a chosen quality in each partition."""

from functools import cache

import pytest

from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from tests.support.predictions import encode_npz

GOOD, FAIR, POOR = 0.95, 0.7, 0.3


@pytest.fixture(scope="session")
def challenge_benchmark(raw_directory, shared_home):
    private = ["S0_2[78]", "S1_3", "S2_4*", "S3_7", "S4_1"]
    return import_mi_motion(raw_directory, shared_home, "divided", sealed=True, private=private)


@cache
def build_entry(benchmark, public=GOOD, private=GOOD):
    """Return an .npz with root damping `public` in the public partition, and `private` likewise."""
    arrays = {}
    for name, scene in benchmark.scenes.items():
        arrays[name] = extrapolate_motion(scene.observed, root_damping=public, limb_damping=0.5)
        rows = benchmark.private.partition_rows[scene]
        arrays[name][rows] = extrapolate_motion(
            scene.observed[rows], root_damping=private, limb_damping=0.5
        )
    return encode_npz(arrays)


def set_rules(admin, benchmark, **rules):
    response = admin.call_api("PATCH", f"/benchmarks/{benchmark.name}/rules", json=rules)
    assert response.status_code == 200, response.text
    return response.json()


def create_team(benchmark, name, founder, *others):
    team = founder.call_api("POST", f"/benchmarks/{benchmark.name}/team", json={"name": name})
    assert team.status_code == 201, team.text
    for other in others:
        assert other.call_api("POST", f"/teams/{team.json()['code']}").status_code == 200
    return team.json()["code"]


def post_action(account, submission_id, action):
    return account.call_api("POST", f"/submissions/{submission_id}/{action}").status_code
