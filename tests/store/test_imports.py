"""Adding a benchmark over REST: its sources, its job and its files."""

import io
import tarfile
import zipfile
from datetime import timedelta

import pytest
from sqlalchemy import update

from motionboard.evaluator.benchmark import list_benchmark_names
from motionboard.evaluator.custom.importer import import_custom
from motionboard.store.boards.service import load_benchmark
from motionboard.store.files.garbage_collection import collect_garbage
from motionboard.store.imports import service as import_service
from motionboard.store.imports.files import release_unused_files
from motionboard.store.jobs import leases
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import IMPORT_QUEUE, DatasetImport, Job, get_utc_now
from motionboard.worker.executor import run_attempt
from motionboard.worker.runner import run_job_inline
from tests.support.custom_datasets import MULTI_PERSON_TOML, write_dataset
from tests.support.in_process_site import (
    create_logged_in_client,
    list_audit_actions,
    on_sqlite,
    override_settings,
    serve_in_thread,
)
from tests.support.servers import create_installation


@pytest.fixture
def admin(site):
    return site.create_account(admin=True)


@pytest.fixture(scope="module")
def duets(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("datasets") / "duets")


def pack_directory(directory, mode="w"):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as archive:
        archive.add(directory, directory.name)
    return stream.getvalue()


def pack_zip(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def post_dataset(admin, files=(), key=None, **fields):
    parts = [(name, (None, value)) for name, value in ({"dataset": "custom"} | fields).items()]
    parts += [("files", item) for item in dict(files).items()]
    headers = {"Idempotency-Key": key} if key else {}
    return admin.call_api("POST", "/benchmarks", files=parts, headers=headers)


def run_import(admin, response):
    """Run the job of the import that `response` describes, and return its report."""
    assert response.status_code == 202, response.text
    site, import_id = admin.installation.site, response.json()["id"]
    run_job_inline(site, import_service.get_import(site, import_id))
    return admin.call_api("GET", f"/imports/{import_id}").json()


def list_stored_files(site, import_id):
    prefix = import_service.get_import(site, import_id).storage_key
    release_unused_files(site)
    collect_garbage(site)
    return list(site.storage.list_files(prefix))


def test_an_upload_gives_the_commands_benchmark_after_a_worker_dies(
    site, admin, tiny_directory, tiny_benchmark
):
    files = {"raw.tar.gz": pack_directory(tiny_directory, "w:gz")}
    fields = {"dataset": "mi-motion", "name": "uploaded", "sealed": "false"}
    assert post_dataset(site.create_account(), **fields).status_code == 403
    response = post_dataset(admin, files, "key", **fields)
    assert post_dataset(admin, files, "key", **fields).json() == response.json()
    assert post_dataset(admin, files, **fields).status_code == 409
    assert admin.call_api("GET", "/benchmarks/uploaded").status_code == 404

    leases.acquire_next_lease(site.site, IMPORT_QUEUE)
    assert f"/admin/imports/{response.json()['id']}" in admin.http.get("/admin/queue").text
    with site.site.begin_transaction() as session:
        session.execute(update(Job).values(heartbeat_at=get_utc_now() - timedelta(minutes=1)))
    leases.recover_expired_leases(site.site)
    report = run_import(admin, response)

    assert (report["status"], report["error"]) == ("done", None)
    info = site.visitor.call_api("GET", "/benchmarks/uploaded").json()
    assert info["data_hash"] == tiny_benchmark.data_hash
    actions = [(admin.name, "start import"), (admin.name, "add benchmark")]
    assert list_audit_actions(site, "uploaded") == actions
    assert admin.call_api("POST", f"/imports/{report['id']}/cancel").status_code == 409
    assert list_stored_files(site.site, report["id"]) == []
    assert list(site.home.glob("scratch/*")) == list(site.home.glob("incoming/*")) == []


def test_a_cancelled_job_adds_nothing(site, admin, duets):
    import_id = post_dataset(admin, {"d.tar": pack_directory(duets)}, name="unused").json()["id"]
    lease = leases.acquire_next_lease(site.site, IMPORT_QUEUE)
    for _ in range(2):
        assert (
            admin.call_api("POST", f"/imports/{import_id}/cancel").json()["status"] == "cancelled"
        )
    assert run_attempt(site.site, lease) == "dropped"
    assert "unused" not in list_benchmark_names(site.home)
    assert [action for _, action in list_audit_actions(site, "unused")] == [
        "start import",
        "cancel import",
    ]
    assert list_stored_files(site.site, import_id) == []


@on_sqlite
def test_a_failed_import_keeps_its_files_for_a_correction_until_they_expire(site, admin, duets):
    invalid = MULTI_PERSON_TOML.replace('"mm"', '"yards"')
    response = post_dataset(admin, {"d.tar": pack_directory(duets)}, name="d", description=invalid)
    report = run_import(admin, response)
    assert report["status"] == "failed"
    assert "recordings.units is 'yards'" in report["error"]
    assert list_stored_files(site.site, report["id"])

    path, options = (
        f"/imports/{report['id']}/start",
        {"dataset": "custom", "name": "d", "preview": True},
    )
    overlapping = {"description": MULTI_PERSON_TOML.replace("take_[89]", "take_[289]")}
    failed = run_import(admin, admin.call_api("POST", path, json=options | overlapping))
    assert "split.train and split.private share" in failed["error"]
    browser = create_logged_in_client(site, admin.name)
    assert "could not be previewed" in browser.http.get(f"/admin/imports/{report['id']}").text
    draft = run_import(admin, admin.call_api("POST", path, json=options))
    assert (draft["status"], draft["options"]["description"]) == ("draft", MULTI_PERSON_TOML)

    with site.site.begin_transaction() as session:
        session.execute(update(DatasetImport).values(started_at=get_utc_now() - timedelta(days=8)))
    assert list_stored_files(site.site, report["id"]) == []
    assert "Upload them again" in admin.call_api("POST", path, json=options).json()["detail"]


def build_link_archive():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        (link := tarfile.TarInfo("link")).type, link.linkname = tarfile.SYMTYPE, ".."
        archive.addfile(link)
    return stream.getvalue()


@on_sqlite
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.zip": pack_zip({"../outside.npy": "x"})}, "contains the path '../outside.npy'"),
        ({"/outside.npy": b"x"}, "contains the path '/outside.npy'"),
        ({"a.tar": build_link_archive()}, "is a link or a special file"),
        ({"a.zip": pack_zip({"a": "x", "a/b": "x"})}, "contains a/b twice"),
        ({"a.zip": pack_zip({"a.npy": bytes(200_000)})}, "too large to extract"),
        ({"a.zip": pack_zip({"a.npy": "x"})[:-10]}, "a.zip is truncated or damaged"),
        ({"a.zip": pack_zip({})}, "has no files"),
        (
            {"a.toml": MULTI_PERSON_TOML.replace("[recordings]", '[recordings]\nfolder = ".."')},
            "recordings.folder is '..'",
        ),
    ],
    ids=["parent", "absolute", "link", "twice", "large", "truncated", "empty", "folder"],
)
def test_invalid_files_fail_with_their_cause(site, admin, files, expected):
    override_settings(site, dataset_limit_gb=1e-4)
    report = run_import(admin, post_dataset(admin, files, name="invalid"))
    assert report["status"] == "failed"
    assert expected in report["error"]


@on_sqlite
def test_no_path_or_link_leaves_the_datasets_directory(site, admin, duets, tmp_path):
    (root := tmp_path / "root").mkdir()
    copy = duets.copy(root / "duets")
    (root / "outside").symlink_to(duets)
    override_settings(site, datasets_directory=root)
    for directory in "..", "outside", str(duets), "duets/duets.toml", "x" * 5000:
        assert post_dataset(admin, name="local", directory=directory).status_code == 422
    assert 'value="outside"' not in admin.http.get("/admin/imports").text

    (link := copy / "hall" / "extra.npy").symlink_to(duets / "hall" / "take_1.npy")
    report = run_import(admin, post_dataset(admin, name="local", directory="duets"))
    assert "duets/hall/extra.npy is a link to" in report["error"]

    link.unlink()
    description = f"{MULTI_PERSON_TOML}# Edited\n"
    response = post_dataset(admin, name="local", directory="duets", description=description)
    assert run_import(admin, response)["status"] == "done"
    assert (copy / "duets.toml").read_text() == MULTI_PERSON_TOML
    expected = import_custom(duets, tmp_path / "home", "local")
    assert load_benchmark(site.site, "local").data_hash == expected.data_hash


def test_with_a_bucket_the_worker_needs_no_shared_home(request, s3, duets, tmp_path):
    with (
        create_installation(request, "embedded", tmp_path, storage_url=s3.create_bucket()) as site,
        serve_in_thread(site),
    ):
        admin = site.create_account(admin=True)
        report = post_dataset(admin, {"d.tar": pack_directory(duets)}, name="duets").json()
        overrides = {"home": tmp_path / "worker", "database_url": str(site.site.engine.url)}
        worker = Site(Settings(**dict(site.site.settings) | overrides))
        run_job_inline(worker, import_service.get_import(worker, report["id"]))
        assert admin.call_api("GET", "/benchmarks/duets").status_code == 200
        assert list_stored_files(worker, report["id"]) == []
        worker.engine.dispose()
