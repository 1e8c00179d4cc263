"""Transactions lock a board before any row on it, so that they cannot deadlock on Postgres."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from sqlalchemy import select, text

from benchmarks.stack import wait_until
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.leaks.screen import LeakRefusal
from motionboard.store.boards.service import get_board, lock_board
from motionboard.store.challenges import teams
from motionboard.store.evaluations.analysis import record_analysis
from motionboard.store.evaluations.baselines import run_parameter_free_baseline
from motionboard.store.evaluations.service import build_evaluations, commit_evaluation
from motionboard.store.jobs import leases
from motionboard.store.maintenance import benchmark_deletion
from motionboard.store.maintenance.account_deletion import delete_user
from motionboard.store.maintenance.retention import Retention
from motionboard.store.submissions import actions
from motionboard.store.submissions.rescoring import rescore_board
from motionboard.store.submissions.service import submit_files
from motionboard.store.tables import TRAIN_QUEUE, Job, Run, Submission, Team
from motionboard.store.training import reproductions
from motionboard.store.training import service as training_service
from motionboard.store.validation import Details, Reason, TeamName
from tests.support.in_process_site import get_account_user, on_postgres
from tests.support.reproductions import create_entrant, submit_source

pytestmark = on_postgres

BLOCKED_COUNT = text(
    "SELECT count(*) FROM pg_stat_activity "
    "WHERE datname = current_database() AND cardinality(pg_blocking_pids(pid)) > 0"
)


@pytest.fixture
def state(site, training_board):
    """A board on which `user` has one scored entry, whose analysis is leased."""
    account = create_entrant(site)
    user, files = get_account_user(site, account), [NamedFile("a.npz", training_board.sample_path)]

    def submit():
        return submit_files(site.site, user, training_board, Details(method="Method"), files)

    lease = leases.acquire_lease(site.site, submit())
    result, _ = run_parameter_free_baseline(training_board, "zero-velocity")
    evaluations = build_evaluations(lease.subject, [result])
    return SimpleNamespace(
        site=site.site,
        benchmark=training_board,
        board=get_board(site.site, training_board),
        account=account,
        user=user,
        admin=get_account_user(site, site.create_account(admin=True)),
        submit=submit,
        entry=lease.subject,
        result=result,
        analysis_lease=commit_evaluation(site.site, lease, *evaluations, was_short=False),
    )


@contextmanager
def queue_behind_board_lock(state, *operations):
    """Yield a session that locks the board, once each of `operations` is blocked, in order."""

    def count_blocked():
        with state.site.open_read_session() as session:
            return session.scalar(BLOCKED_COUNT)

    futures = []
    with ThreadPoolExecutor() as pool, state.site.begin_transaction() as session:
        lock_board(session, state.board.id)
        for operation in operations:
            futures.append(pool.submit(operation))
            wait_until(lambda: futures[-1].done() or count_blocked() == len(futures), 15, 0.005)
            assert not futures[-1].done(), futures[-1].exception() or "It did not lock the board."
        yield session
    for future in futures:
        future.result()


def assert_board_is_locked_first(state, function, *arguments, **options):
    with queue_behind_board_lock(state, lambda: function(*arguments, **options)) as session:
        for table in Team, Job, Run, Submission:
            ids = select(table.id).order_by(table.id)
            unlocked_ids = session.scalars(ids.with_for_update(skip_locked=True)).all()
            assert unlocked_ids == session.scalars(ids).all(), f"{table.__name__} is locked first."


def test_analysis_and_team_change_do_not_deadlock(state):
    with queue_behind_board_lock(
        state,
        lambda: record_analysis(state.site, state.analysis_lease, state.entry, [state.result]),
        lambda: teams.create_team(state.site, state.user, state.board, TeamName(name="Team")),
    ):
        pass
    assert state.account.get_report(state.entry.id)["team"] == "Team"
    assert not leases.renew_lease(state.site, state.analysis_lease)


def test_participants_lock_the_board_first(state):
    site, user, admin, board = state.site, state.user, state.admin, state.board
    assert_board_is_locked_first(state, teams.create_team, site, user, board, TeamName(name="Team"))
    assert_board_is_locked_first(state, teams.rotate_join_code, site, user, board)
    code = teams.find_user_team(site, user, board).code
    assert_board_is_locked_first(state, teams.join_team, site, admin, code)
    assert_board_is_locked_first(state, teams.leave_team, site, admin, board, actor=admin)
    assert_board_is_locked_first(state, state.submit)
    for action in "anonymise", "withdraw", "publish":
        assert_board_is_locked_first(
            state, actions.apply_action, site, user, state.entry.id, action
        )
    assert_board_is_locked_first(state, delete_user, site, user, actor=admin)


def test_workers_lock_the_board_first(state, tmp_path):
    site, entry, results = state.site, state.entry, [state.result]
    assert_board_is_locked_first(state, record_analysis, site, state.analysis_lease, entry, results)
    assert_board_is_locked_first(state, Retention(site)._mark_files_deleted, entry.id)
    lease = leases.acquire_lease(site, state.submit())
    evaluations = build_evaluations(lease.subject, results)
    assert_board_is_locked_first(state, commit_evaluation, site, lease, *evaluations)
    actions.apply_action(site, state.admin, lease.subject.id, "rescore")
    lease = leases.acquire_lease(site, lease.subject)
    assert_board_is_locked_first(state, leases.record_failure, site, lease, LeakRefusal("A leak."))

    (weights := tmp_path / "weights").write_bytes(b"weights")
    submit_source(state.account, state.benchmark)
    lease = leases.acquire_next_lease(site, TRAIN_QUEUE)
    assert_board_is_locked_first(state, reproductions.finish_seed, site, lease, weights)
    weights.write_bytes(b"weights")
    run = training_service.start_run(site, state.admin, state.benchmark, "hri", {"epochs": 1}, [0])
    lease = leases.acquire_lease(site, run)
    assert_board_is_locked_first(state, training_service.finish_run, site, lease, [], [weights], {})


def test_admins_lock_the_board_first(state, monkeypatch):
    site, admin, benchmark = state.site, state.admin, state.benchmark
    assert_board_is_locked_first(
        state, actions.set_hidden, site, admin, state.entry.id, Reason(reason="Spam"), "participant"
    )
    assert_board_is_locked_first(state, rescore_board, site, admin, state.board)
    assert_board_is_locked_first(
        state, training_service.start_run, site, admin, benchmark, "hri", {"epochs": 1}, [0]
    )
    with monkeypatch.context() as patch:
        patch.setattr(benchmark_deletion, "finish_deletions", lambda _site: None)
        benchmark_deletion.delete_benchmark(site, benchmark, benchmark.name, actor=admin)
    assert_board_is_locked_first(state, benchmark_deletion.finish_deletions, site)
