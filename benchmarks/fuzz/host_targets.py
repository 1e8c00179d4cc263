"""Fuzz targets for the files that a host supplies: a custom dataset and a backup."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from sqlalchemy import Connection

from benchmarks import mocap_files, small_data
from benchmarks.fuzz.harness import Input, Target
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.custom.sources import read_source
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.mocap.bvh import read_bvh
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.synthetic import generate_recording
from motionboard.migrations import LATEST_REVISION, get_schema_revision, upgrade_schema
from motionboard.migrations.restore import restore_backup
from motionboard.migrations.steps import apply_migrations
from motionboard.store.accounts import tokens, users
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.maintenance.backup import write_backup
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.worker.runner import drain_queue

# It has no `recordings.folder`, which a mutation would point outside the temporary directory.
_TOML = """protocol = "{protocol}"
frame_rate = 10
sealed = true
[recordings]
units = "m"
up = "z"
frame_rate = 20
first_axis = "persons"
keep_joints = {positions}
[skeleton]
joints = {joints}
parents = {parents}
root = {root}
{landmarks}
[windows]
observed = 5
future = 20
test_stride = 45
training_stride = 20
{horizons}
[scenes]
hall = "hall"
[split]
train = ["*/take_0"]
test = ["*/take_1"]
private = ["hall/take_2"]
"""


def write_dataset(directory: Path, protocol: str) -> Path:
    """Write a custom dataset for `protocol`, and return the path of its TOML file."""
    (hall := directory / protocol / "hall").mkdir(parents=True)
    persons = 2 if protocol == "multi-person" else 1
    for number in range(3):
        np.save(
            hall / f"take_{number}.npy",
            generate_recording("park", persons, 150, number).astype(np.float32),
        )
    skeleton = MULTI_PERSON.skeleton
    text = _TOML.format(
        protocol=protocol,
        positions=[index for index in range(20) if index not in (2, 6)],
        joints=json.dumps([joint.name for joint in skeleton.joints]),
        parents=[joint.parent for joint in skeleton.joints],
        root=skeleton.root,
        landmarks=f"head = {skeleton.head}\nfeet = {list(skeleton.feet)}" if persons > 1 else "",
        horizons="horizons_ms = [200, 1000]\nshortest_future = 10" if persons > 1 else "",
    )
    (toml := hall.with_name("data.toml")).write_text(text)
    return toml


def create_custom_benchmark(directory: Path) -> Benchmark:
    return import_custom(write_dataset(directory, "multi-person"), directory, "custom")


def _import_with_file(file: NamedFile, directory: Path) -> None:
    """Import a dataset with one file replaced. `file.name` is PROTOCOL+PATH+PARTS."""
    protocol, *path_parts = file.name.split("+")
    with TemporaryDirectory(dir=directory) as case_directory:
        copy = shutil.copytree(directory / protocol, Path(case_directory, "data"))
        copy.joinpath(*path_parts).with_suffix(".npy").unlink(missing_ok=True)
        shutil.copy(file.path, copy.joinpath(*path_parts))
        import_custom(copy, Path(case_directory, "home"), "fuzz")


def build_custom_toml_target(directory: Path) -> Target:
    protocols = "multi-person", "stochastic"
    valid = [Input(f"{p}+data.toml", write_dataset(directory, p).read_bytes()) for p in protocols]
    return Target(lambda file: _import_with_file(file, directory), valid)


def build_custom_recordings_target(directory: Path) -> Target:
    valid = []
    for protocol in "multi-person", "stochastic":
        recording = write_dataset(directory, protocol).with_name("hall") / "take_1.npy"
        np.savez(packed := directory / "take.npz", motion=np.load(recording), rate=20)
        valid += [
            Input(f"{protocol}+hall+take_1{f.suffix}", f.read_bytes()) for f in (recording, packed)
        ]
    return Target(lambda file: _import_with_file(file, directory), valid)


def build_mocap_target(directory: Path) -> Target:
    bvh = mocap_files.write_bvh(directory / "take.bvh", 0, seconds=0.2)
    capture = read_bvh(NamedFile(bvh.name, bvh))
    suffixes = ".csv", ".trc", ".c3d", ".mat"
    paths = [bvh, *(mocap_files.write_capture(bvh.with_suffix(s), capture) for s in suffixes)]
    paths.append(mocap_files.write_hdf5_matlab(directory / "hdf5.mat", capture))

    def read(file: NamedFile) -> None:
        read_source("take", file).load()

    # The binary formats get a tenth of the cases, since each of theirs starts a process.
    return Target(read, [Input(path.name, path.read_bytes()) for path in paths[:3] * 9 + paths[3:]])


def build_backups_target(directory: Path) -> Target:
    site = Site(Settings(home=directory / "home"))
    upgrade_schema(site.engine)
    with closing(sqlite3.connect(str(site.engine.url.database))) as database:
        # The first and last statements are BEGIN and COMMIT.
        schema_statements = list(database.iterdump())[1:-1]
    tokens.create_api_token(site, users.add_user(site, "fuzz", "any password"), "fuzz")
    ensure_baseline_entries(
        site,
        PRESETS["humaneva"].import_dataset(
            small_data.write_small_archive(directory), site.home, "fuzz", sealed=False
        ),
    )
    drain_queue(site, "score")
    backup_path = write_backup(site, directory / "site.zip").path
    site.engine.dispose()

    def migrate_database(connection: Connection, revision: str) -> None:
        """Create an empty database's latest schema from its dump, which is faster than Alembic."""
        if revision == LATEST_REVISION and get_schema_revision(connection) is None:
            for statement in schema_statements:
                connection.exec_driver_sql(statement)
        else:
            apply_migrations(connection, revision)

    def read(file: NamedFile) -> None:
        with (
            TemporaryDirectory(dir=directory) as case_directory,
            # os.sync would wait for every process's writes.
            patch("os.sync"),
            patch("motionboard.migrations.restore.apply_migrations", migrate_database),
        ):
            restore_backup(Settings(home=Path(case_directory, "home")), file.path)

    return Target(read, [Input(backup_path.name, backup_path.read_bytes())])
