from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from sqlalchemy import update

from motionboard.store.tables import Submission, get_utc_now
from tests.support.predictions import predict_damped


def test_only_revealed_scores_are_charged(stopped_site, tiny_benchmark):
    board, owner = (
        stopped_site.add_benchmark(tiny_benchmark),
        stopped_site.start().create_account(),
    )
    predictions = {"park": predict_damped(board.scenes["park"])}
    assert owner.post_predictions(board, b"junk").status_code == 422
    assert (
        owner.submit_predictions(board, {"park": board.scenes["park"].future})["status"] == "failed"
    )
    for private in "false", "true", "false":
        report = owner.submit_predictions(board, predictions, private=private)
        assert report["status"] == "done"
    owner.call_api("POST", f"/submissions/{report['id']}/withdraw")
    response = owner.post_predictions(board, predictions)
    assert (response.status_code, "3 scores in 24 hours" in response.json()["detail"]) == (
        429,
        True,
    )

    assert (
        owner.post_predictions(stopped_site.add_benchmark(tiny_benchmark), predictions).status_code
        == 202
    )
    admin = stopped_site.create_account(admin=True)
    assert [admin.post_predictions(board, predictions).status_code for _ in range(4)] == [202] * 4
    with stopped_site.site.begin_transaction() as session:
        session.execute(
            update(Submission).values(created_at=get_utc_now() - timedelta(hours=24, seconds=1))
        )
    assert owner.post_predictions(board, predictions).status_code == 202


def test_attempts_without_a_score_have_a_separate_limit(workerless_site, tiny_benchmark):
    board = workerless_site.add_benchmark(tiny_benchmark)
    owner = workerless_site.create_account()
    predictions = {"park": predict_damped(board.scenes["park"])}
    for _ in range(4):
        owner.call_api(
            "POST", f"/submissions/{owner.enqueue_predictions(board, predictions)}/cancel"
        )
    assert owner.post_predictions(board, b"junk").status_code == 422
    response = owner.post_predictions(board, predictions)
    assert (response.status_code, "5 refused or cancelled" in response.json()["detail"]) == (
        429,
        True,
    )


def test_concurrent_uploads_cannot_exceed_the_quota(workerless_site, tiny_benchmark):
    board = workerless_site.add_benchmark(tiny_benchmark)
    owner = workerless_site.create_account()
    predictions = {"park": predict_damped(board.scenes["park"])}
    with ThreadPoolExecutor(12) as pool:
        statuses = sorted(
            pool.map(lambda _: owner.post_predictions(board, predictions).status_code, range(12))
        )
    assert statuses == [202] * 3 + [429] * 9
    assert len(list(workerless_site.home.glob("submissions/*"))) == 3
