"""A run replaces the reference entry only by its validation error, or when an admin promotes it."""

import pytest
from sqlalchemy import delete

from motionboard.store import audit
from motionboard.store.accounts import tokens
from motionboard.store.evaluations.baselines import run_parameter_free_baseline
from motionboard.store.evaluations.service import build_evaluations, commit_evaluation
from motionboard.store.jobs import leases
from motionboard.store.submissions import service as submission_service
from motionboard.store.tables import Job
from motionboard.store.training import service as training_service
from tests.support.servers import run_in_process

MODEL = "hri"


@pytest.fixture
def board(server, tiny_benchmark):
    return server.add_benchmark(tiny_benchmark)


@pytest.fixture
def finish_run(server, board, admin, tmp_path, monkeypatch):
    """Return a function that records a run with these best validation errors, one per seed.

    Its jobs are in a queue that no worker serves, and are finished here without a model.
    """
    monkeypatch.setattr(training_service, "TRAIN_QUEUE", "unserved")
    monkeypatch.setattr(submission_service, "INFER_QUEUE", "unserved")
    monkeypatch.setattr(training_service.job_queue, "notify_workers", lambda *_: None)
    site, (result, cost) = server.site, run_parameter_free_baseline(board, "zero-velocity")
    user = tokens.authenticate_api_token(site, admin.token)
    (weights := tmp_path / "weights").write_bytes(b"weights")

    def finish(*errors_mm, windows=4):
        progress = [
            {
                "seed": seed,
                "device": "cpu",
                "step": 2,
                "steps_per_epoch": 1,
                "epochs": 2,
                "seconds": 1,
                "losses": [],
            }
            | {"best_epoch": 1, "validation_windows": windows}
            | {"history": [{"epoch": n, "loss": 1, "validation_mm": n * error} for n in (1, 2)]}
            for seed, error in enumerate(errors_mm)
        ]
        run = training_service.start_run(
            site, user, board, MODEL, {"epochs": 2}, range(len(errors_mm))
        )
        training_service.finish_run(site, leases.acquire_lease(site, run), progress, [weights], {})
        entry = training_service.get_run(site, user, run.id).submission
        evaluations = build_evaluations(entry, [result], [cost | {"directions": 3}])
        commit_evaluation(site, leases.acquire_lease(site, entry), *evaluations)
        with site.begin_transaction() as session:
            session.execute(delete(Job).where(Job.queue == "unserved"))
        return admin.call_api("GET", f"/runs/{run.id}").json()

    return finish


def test_only_lower_validation_error_replaces_reference(board, admin, owner, finish_run):
    first = finish_run(100, 140)
    assert (first["validation_mm"], first["reference_run_id"]) == (120, first["id"])
    worse, equal, incomparable = finish_run(230), finish_run(120), finish_run(50, windows=1)
    assert owner.get_reference_ids(board)[MODEL] == first["submission_id"]
    assert equal["reference_run_id"] == first["id"]
    assert "validated on different windows" in incomparable["outcome"]
    assert f"230.0 mm for run {worse['id']} and 120.0 mm" in worse["outcome"]
    page = admin.http.get(f"/runs/{worse['id']}").text
    assert worse["outcome"] in page
    test_score = admin.get_report(worse["submission_id"])["ranking_score"]["value"]
    assert f"Its test score is <b>{test_score:.1f}&nbsp;mm</b>" in page
    assert (first["is_reference"], worse["is_reference"]) == (True, False)
    assert owner.call_api("GET", f"/submissions/{worse['submission_id']}").status_code == 404
    better = finish_run(119)
    assert owner.get_reference_ids(board)[MODEL] == better["submission_id"]


def test_admin_promotes_run_by_page_api_or_command(server, board, admin, owner, finish_run):
    first, worse = finish_run(120), finish_run(230)
    assert owner.call_api("POST", f"/runs/{first['id']}/promote").status_code == 403
    for run, promote in [
        (worse, lambda id: admin.http.post(f"/runs/{id}/promote")),
        (first, lambda id: admin.call_api("POST", f"/runs/{id}/promote")),
        (worse, lambda id: run_in_process(server, "promote", id, token=admin.token)),
        (
            first,
            lambda id: run_in_process(
                server, "promote", id, "--server", server.url, token=admin.token
            ),
        ),
    ]:
        # The second call changes nothing.
        for _ in range(2):
            promote(run["id"])
            assert owner.get_reference_ids(board)[MODEL] == run["submission_id"]
    events = audit.list_events(
        server.site, containing=f"{MODEL} on {board.name}, replacing", limit=10
    )
    assert [event.subject for event in events] == [f"run {r['id']}" for r in (first, worse)] * 2


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_leaderboard_and_report_show_same_cost(board, owner, finish_run):
    submission_id = finish_run(120)["submission_id"]
    [row] = (row for row in owner.get_leaderboard(board)["entries"] if row["method"] == MODEL)
    assert owner.get_report(submission_id)["cost"] == row["cost"]
    assert row["cost"]["directions"] == 3
