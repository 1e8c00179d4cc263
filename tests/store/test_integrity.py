"""Damaged ground truth scores nothing, and affects no other benchmark."""

import os
import shutil
from pathlib import Path

import pytest
from sqlalchemy import select, update

from benchmarks.stack import wait_until
from motionboard import score
from motionboard.evaluator import integrity
from motionboard.evaluator.benchmark import get_benchmark_directory, open_benchmark
from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.errors import DamagedBenchmark
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.integrity import CHECKSUMS, verify_all_files, verify_ground_truth
from motionboard.store.accounts import tokens
from motionboard.store.challenges.visibility import get_submission
from motionboard.store.files.submission_files import build_storage_key
from motionboard.store.jobs import queue as job_queue
from motionboard.store.submissions import service as submission_service
from motionboard.store.submissions.reports import build_report
from motionboard.store.tables import Job
from motionboard.store.validation import Details
from motionboard.worker.handlers import results as job_results
from motionboard.worker.runner import drain_queue
from tests.support.custom_datasets import MULTI_PERSON_TOML, STOCHASTIC_TOML, write_dataset
from tests.support.damage import replace_content, truncate_file, zero_block
from tests.support.servers import SiteInstallation

embedded = pytest.mark.parametrize("server", ["embedded"], indirect=True)


def copy_benchmark(benchmark, home, *, has_checksums=True):
    directory = shutil.copytree(benchmark.directory, get_benchmark_directory(home, "copy"))
    if not has_checksums:
        (directory / CHECKSUMS).unlink()
    return open_benchmark(home, "copy")


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize(
    ("fixture", "path", "damage"),
    [
        ("tiny_benchmark", "windows/street.npy", zero_block),
        ("tiny_benchmark", "windows/street.npy", truncate_file),
        ("tiny_benchmark", "windows/park.spectra.npz", zero_block),
        ("tiny_benchmark", "benchmark.json", truncate_file),
        ("tiny_benchmark", "benchmark.json", Path.unlink),
        ("stochastic_benchmark", "windows/all.npy", zero_block),
        ("stochastic_benchmark", "windows/all.references.npz", zero_block),
        ("stochastic_benchmark", "windows/all.references.npz", Path.unlink),
    ],
)
def test_local_scoring_detects_damage(request, tmp_path, has_checksums, fixture, path, damage):
    source = request.getfixturevalue(fixture)
    benchmark = copy_benchmark(source, tmp_path, has_checksums=has_checksums)
    verify_ground_truth(benchmark)
    damage(benchmark.directory / path)
    with pytest.raises(DamagedBenchmark):
        score("copy", benchmark.sample_path, home=tmp_path)
    shutil.copy(source.directory / path, benchmark.directory / path)
    verify_all_files(open_benchmark(tmp_path, "copy"))


@pytest.mark.parametrize(
    "description", [MULTI_PERSON_TOML, STOCHASTIC_TOML], ids=["multi-person", "stochastic"]
)
def test_data_hash_verifies_a_custom_benchmark_with_private_recordings(tmp_path, description):
    path = write_dataset(tmp_path / "data", description) / "duets.toml"
    benchmark = import_custom(path, tmp_path / "home", "custom")
    (benchmark.directory / CHECKSUMS).unlink()
    verify_all_files(benchmark)
    zero_block(next(iter(benchmark.scenes.values())).file)
    with pytest.raises(DamagedBenchmark, match="data hash"):
        verify_ground_truth(benchmark)


def test_damage_with_unchanged_metadata_is_found_after_the_interval(
    tiny_benchmark, tmp_path, monkeypatch
):
    benchmark = copy_benchmark(tiny_benchmark, tmp_path)
    monkeypatch.setattr(integrity, "_REVERIFY_INTERVAL_S", 1e12)
    verify_ground_truth(benchmark)
    status = (path := benchmark.scenes["park"].file).stat()
    with path.open("r+b") as stream:
        stream.seek(1000)
        stream.write(bytes(256))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    verify_ground_truth(benchmark)
    monkeypatch.setattr(integrity, "_REVERIFY_INTERVAL_S", 1e-6)
    with pytest.raises(DamagedBenchmark, match=r"park\.npy"):
        verify_ground_truth(benchmark)


@pytest.mark.parametrize("during_scoring", [False, True])
def test_job_waits_for_benchmark_repair_without_blocking_others(
    tiny_benchmark, tmp_path, monkeypatch, during_scoring
):
    monkeypatch.setattr(job_queue, "notify_workers", lambda *_: None)
    installation = SiteInstallation(tmp_path / "home")
    site = installation.site
    damaged, intact = (installation.add_benchmark(tiny_benchmark) for _ in range(2))
    owner = tokens.authenticate_api_token(site, installation.create_account().token)
    files = [NamedFile("p.npz", tiny_benchmark.sample_path)]
    blocked, other = (
        submission_service.submit_files(site, owner, benchmark, Details(method="M"), files)
        for benchmark in (damaged, intact)
    )
    path, score_files = damaged.scenes["street"].file, job_results.score_files

    def damage_and_score(benchmark, *arguments):
        if benchmark.name == damaged.name:
            zero_block(path)
        return score_files(benchmark, *arguments)

    def get_report(submission):
        return build_report(site, get_submission(site, owner, submission.id), viewer=owner)

    with monkeypatch.context() as patch:
        if during_scoring:
            patch.setattr(job_results, "score_files", damage_and_score)
        else:
            zero_block(path)
        drain_queue(site, "score")
    assert [get_report(item).status for item in (blocked, other)] == ["queued", "done"]

    replace_content(path, tiny_benchmark.scenes["street"].file.read_bytes())
    with site.begin_transaction() as session:
        assert set(session.scalars(select(Job.attempts))) == {0}
        session.execute(update(Job).values(heartbeat_at=None))
    drain_queue(site, "score")
    assert get_report(blocked).scores == get_report(other).scores != []
    site.engine.dispose()


@embedded
def test_unreadable_benchmark_affects_only_its_own_pages(server, board, tiny_benchmark, admin):
    damaged = server.add_benchmark(tiny_benchmark)
    own_paths = f"/benchmarks/{damaged.name}", f"/api/v1/benchmarks/{damaged.name}/leaderboard"
    assert [server.visitor.http.get(path).status_code for path in own_paths] == [200, 200]
    truncate_file(manifest := damaged.directory / "benchmark.json")
    try:
        for path in own_paths:
            response = server.visitor.http.get(path)
            assert response.status_code == 503
            assert "benchmark.json cannot be parsed" in response.text
        for path in "/", "/account", "/admin/users", "/admin/entries", "/admin/training":
            assert admin.http.get(path).status_code == 200
        names = {item["name"] for item in admin.call_api("GET", "/benchmarks").json()}
        assert names & {board.name, damaged.name} == {board.name}
        assert f"{damaged.name} is damaged" in admin.http.get("/admin").text
        assert "motionboard_damaged_benchmarks 1.0" in admin.http.get("/metrics").text
    finally:
        replace_content(manifest, (tiny_benchmark.directory / "benchmark.json").read_bytes())
    assert [server.visitor.http.get(path).status_code for path in own_paths] == [200, 200]


@embedded
def test_damaged_upload_is_not_rescored(server, board, admin):
    before = admin.submit_predictions(board)
    assert admin.get_analysis(before["id"])["status"] == "done"
    submission = get_submission(server.site, None, before["id"])
    zero_block(server.home / build_storage_key(submission.storage_key, 0))
    assert admin.call_api("POST", f"/submissions/{submission.id}/rescore").is_success
    wait_until(lambda: not job_queue.is_pending(server.site, submission))
    after = admin.get_report(submission.id)
    assert "no longer has its SHA-256" in after["rescoring_error"]
    assert after["provenance"] == before["provenance"]


@embedded
def test_missing_viewer_files_are_reported(server, board, admin):
    submission_id = admin.submit_predictions(board)["id"]
    assert admin.get_analysis(submission_id)["status"] == "done"
    path = f"/benchmarks/{board.name}/windows/park/0?id={submission_id}"
    assert admin.call_api("GET", path).status_code == 200
    for damage in truncate_file, Path.unlink:
        damage(server.home / f"motion/{submission_id}/park.npy")
        response = admin.call_api("GET", path)
        assert (response.status_code, "scoring it again" in response.text) == (404, True)
