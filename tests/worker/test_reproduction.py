"""Training of submitted code in the sandbox. Guards are tested on the test site's own files."""

from dataclasses import replace
from textwrap import dedent, indent

import pytest

from motionboard import Client
from motionboard.evaluator.formats.code_package import read_directory
from motionboard.store.challenges.visibility import get_submission
from motionboard.store.jobs import leases
from motionboard.store.tables import INFER_QUEUE, TRAIN_QUEUE
from motionboard.store.training import reproductions
from motionboard.worker import executor, runner
from motionboard.worker.handlers import reproduction
from motionboard.worker.training import run_monitor
from tests.support.challenges import set_rules
from tests.support.in_process_site import on_sqlite
from tests.support.reproductions import create_entrant, submit_source

pytestmark = [pytest.mark.usefixtures("forked_children"), on_sqlite]

ENTRY_TEMPLATE = """
import os, time, torch
def load_model(checkpoint_directory, device):
    {load}
    return lambda observed: observed[..., -1:, :, :].repeat(25, axis=-3) + offset
def train_model(train_dataset, validation_dataset, checkpoint_directory, device, seed):
{train}
"""


def build_entry(train, load="offset = 0"):
    return ENTRY_TEMPLATE.format(train=indent(dedent(train), "    "), load=load)


@pytest.fixture
def run_training(site, training_board, monkeypatch):
    """Return a function that trains an entry under `limits`, and returns its report and log."""
    create_sandbox = reproduction.create_sandbox

    def run(entry, seed_count=1, **limits):
        def create_limited_sandbox(*arguments):
            sandbox = create_sandbox(*arguments)
            return replace(sandbox, limits=replace(sandbox.limits, **limits))

        monkeypatch.setattr(reproduction, "create_sandbox", create_limited_sandbox)
        entrant = create_entrant(site)
        accepted = submit_source(entrant, training_board, entry, seed_count=seed_count)
        runner.drain_queue(site.site, TRAIN_QUEUE, device="cpu")
        log = entrant.call_api("GET", f"/runs/{accepted['run_id']}/log").json()
        return entrant.get_report(accepted["id"]), log

    return run


def test_trained_seeds_are_scored_as_reproduced(site, training_board, tmp_path, capsys):
    train = """
        offset = torch.randn(3, requires_grad=True)
        optimizer = torch.optim.Adam([offset], 0.1)
        for observed, future in torch.utils.data.DataLoader(train_dataset, num_workers=2):
            (observed[..., -1:, :, :] + offset - future).square().mean().backward()
            optimizer.step()
        print(torch.initial_seed(), len(train_dataset), len(validation_dataset))
        torch.save(offset.detach() / 100, checkpoint_directory / "offset.pt")
        (checkpoint_directory / "done").touch()
    """
    load = "offset = torch.load(checkpoint_directory / 'offset.pt').numpy()"
    (tmp_path / "motionboard_entry.py").write_text(build_entry(train, load))
    client = Client(site.url, create_entrant(site).token)
    options = {"method": "Offset", "reproduce": True, "seed_count": 2, "wait": False}
    accepted = client.submit(training_board.name, tmp_path, **options)
    set_rules(site.create_account(admin=True), training_board, closes_at="now")
    for queue in TRAIN_QUEUE, INFER_QUEUE:
        runner.drain_queue(site.site, queue, device="cpu")
    report, run = client.wait(accepted["id"]), client.run(accepted["run_id"])
    assert (report["level"], report["seed_count"]) == ("reproduced", 2)
    assert report["ranking_score"]["spread"] > 0
    # It was submitted before the deadline.
    assert get_submission(site.site, None, report["id"]).is_eligible
    assert run["source_hash"] == read_directory(tmp_path).compute_hash()
    assert [(seed["seed"], seed["device"]) for seed in run["progress"]] == [(0, "cpu"), (1, "cpu")]
    counts, output = training_board.window_counts, capsys.readouterr().err
    assert all(f"\n{seed} {counts['train']} {counts['validation']}\n" in output for seed in (0, 1))
    assert output.count("Checkpoint files: 2 ") == 2
    path = client.weights(run["id"], tmp_path / "trained.zip", seed=1)
    assert path.stat().st_size == report["files"][1]["size"]


def test_code_reads_only_two_splits_and_writes_only_checkpoints(site, training_board, run_training):
    # The other boards are hard links to the same files.
    paths = set(map(str, [*site.site.home.iterdir(), *training_board.directory.rglob("*")]))
    splits = [str(training_board.get_download_path(split)) for split in ("train", "validation")]
    train = f"""
        def is_allowed(path, flags):
            try:
                os.close(os.open(path, flags))
            except PermissionError:
                return False
            return True
        paths = {sorted(paths)} + [checkpoint_directory.parent / "source.zip"]
        print([path for path in paths if is_allowed(path, os.O_RDONLY)])
        outside = [{splits[0]!r}, {str(site.site.home / "new")!r}, checkpoint_directory / "../new"]
        print([is_allowed(path, os.O_WRONLY | os.O_CREAT) for path in outside])
        os.symlink({str(training_board.get_download_path())!r}, checkpoint_directory / "link")
    """
    report, log = run_training(build_entry(train))
    assert log["text"].splitlines()[1:3] == [str(splits), "[False, False, False]"]
    assert (report["status"], report["server_fault"], report["files"]) == ("failed", False, [])
    assert "in train_model\n    os.symlink" in report["error"]


def test_log_keeps_only_its_end_without_control_characters(run_training):
    _, log = run_training(build_entry(r"print('\0\x1b[0mé\n' * 10**5, end='end')"), log_kb=1)
    assert "é\né\nend[seed 0] Finished." in log["text"] and len(log["text"].encode()) <= 1000
    assert log["skipped_bytes"] > 0


def test_log_has_relative_paths_of_libraries_and_the_package(run_training):
    _, log = run_training(build_entry("print(torch.__file__, __file__)"))
    assert "\ntorch/__init__.py motionboard_entry.py\n" in log["text"]


def test_time_is_limited(run_training):
    report, _ = run_training(build_entry("while True: pass"), training_minutes=0.001)
    assert "train_model ran past its time limit" in report["error"]


def test_disk_is_limited(run_training):
    train = """
        for index in range(5):
            (checkpoint_directory / str(index)).write_bytes(bytes(900_000))
        time.sleep(99)
    """
    assert "limit on disk space" in run_training(build_entry(train), disk_mb=1)[0]["error"]


@pytest.mark.parametrize(
    ("load", "expected", "trained_count"),
    [
        ("import absent", "No module named 'absent'", 0),
        ("pass\ndef load_model(directory):", "The parameters of load_model are (directory)", 0),
        ("open(checkpoint_directory / 'absent')", "FileNotFoundError", 1),
    ],
)
def test_broken_load_model_fails_early(run_training, load, expected, trained_count):
    report, log = run_training(build_entry("pass", load), seed_count=3)
    assert expected in report["error"] and log["text"].count("Training on cpu") == trained_count


def test_budget_ends_a_run_that_shares_it_with_another(site, training_board, monkeypatch):
    monkeypatch.setattr(run_monitor, "_REPORT_INTERVAL_S", 0.02)
    set_rules(site.create_account(admin=True), training_board, training_budget_minutes=1)
    entrant, entry = create_entrant(site), build_entry("time.sleep(99)")
    reports = [submit_source(entrant, training_board, entry) for _ in range(2)]
    other_lease, lease = (leases.acquire_next_lease(site.site, TRAIN_QUEUE) for _ in reports)
    reproductions.record_training_time(site.site, other_lease, "cpu", 59.9)
    assert executor.run_attempt(site.site, lease, device="cpu") == "refused"
    assert "budget" in entrant.get_report(reports[1]["id"])["error"]
    assert (
        entrant.call_api("GET", f"/runs/{lease.subject.id}").json()["progress"][0]["seconds"] >= 0.1
    )
