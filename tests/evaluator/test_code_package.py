"""Recognising, validating and packing code packages."""

import io
import os
import shutil
import stat
import subprocess
import tarfile
import zipfile

import numpy as np
import pytest

from motionboard import Refusal
from motionboard.evaluator.formats import code_package
from motionboard.evaluator.formats.code_package import (
    ENTRY_FILE,
    is_package,
    open_package,
    pack_directory,
    read_directory,
)
from motionboard.evaluator.formats.npy import NamedFile

FILES = {"checkpoints/a.pt": b"\0\1", "models/net.py": b"", ENTRY_FILE: b"# \xc3\xa9\n"}
IGNORED = (".git/HEAD", ".env", "models/__pycache__/net.pyc", ".DS_Store", "Thumbs.db")


@pytest.fixture
def directory(tmp_path):
    for path, content in (FILES | dict.fromkeys(IGNORED, b"x")).items():
        (tmp_path / "entry" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "entry" / path).write_bytes(content)
    return tmp_path / "entry"


def to_files(*paths):
    return [NamedFile(os.fspath(path).rpartition("/")[2], path) for path in paths]


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name in members:
            archive.writestr(name, "x")
    return to_files(path)


@pytest.mark.parametrize("base", [".", "entry"])
@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "zstdtar"])
def test_archive_equals_its_directory(directory, tmp_path, archive_format, base):
    root = directory if base == "." else tmp_path
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", archive_format, root, base)
    with open_package(to_files(archive)) as package:
        assert package.compute_hash() == read_directory(directory).compute_hash()
        package.extract(output := tmp_path / "output")
    paths = [path for path in output.rglob("*") if path.is_file()]
    assert {str(path.relative_to(output)): path.read_bytes() for path in paths} == FILES


def test_hash_can_be_verified_with_sha256sum(directory):
    command = f"sha256sum {' '.join(FILES)} | sha256sum"
    output = subprocess.check_output(command, shell=True, cwd=directory, text=True)
    assert output.split()[0] == read_directory(directory).compute_hash()


def test_packing_ignores_times_modes_and_virtual_environments(directory):
    pack_directory(directory, first := io.BytesIO())
    os.utime(directory / ENTRY_FILE, (10**9, 10**9))
    (directory / ENTRY_FILE).chmod(0o700)
    (directory / "venv").mkdir()
    (directory / "venv/pyvenv.cfg").touch()
    pack_directory(directory, second := io.BytesIO())
    assert first.getvalue() == second.getvalue()


def test_directories_and_loose_files_are_packages_and_predictions_are_not(directory, tmp_path):
    assert is_package(to_files(directory))
    assert is_package(to_files(directory / ENTRY_FILE, directory / "models/net.py"))
    np.savez(tmp_path / "a.npz", park=np.zeros(3))
    (tmp_path / "damaged.zip").write_bytes(b"PK\3\4")
    (tmp_path / "damaged.gz").write_bytes(b"\x1f\x8b\x08" + bytes(20))
    for name in "a.npz", "damaged.zip", "damaged.gz", "entry/models":
        assert not is_package(to_files(tmp_path / name))
    with pytest.raises(Refusal, match="one of 2 files"):
        is_package(to_files(tmp_path / "a.npz", directory))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        *(
            ([ENTRY_FILE, path], "contains the path")
            for path in ("../a", "/a", "a/../../b", "..\\a", "C:/a", "a\nb", "a" * 256)
        ),
        ([ENTRY_FILE, f"./{ENTRY_FILE}"], "twice"),
        ([ENTRY_FILE, "a", "a/b"], "contains a twice"),
        ([f"a/b/{ENTRY_FILE}"], "at its top"),
        ([f"a/{ENTRY_FILE}", "b.py"], "at its top"),
    ],
)
def test_invalid_paths_are_refused(tmp_path, members, message):
    with pytest.raises(Refusal, match=message):
        is_package(write_zip(tmp_path / "entry.zip", members))


def test_links_are_refused(directory, tmp_path):
    (directory / "link").symlink_to(tmp_path)
    with tarfile.open(tmp_path / "entry.tar", "w") as archive:
        archive.add(directory, "entry")
    link = zipfile.ZipInfo("link")
    link.external_attr = stat.S_IFLNK << 16
    write_zip(tmp_path / "entry.zip", [ENTRY_FILE, link])
    for name in "entry", "entry.tar", "entry.zip":
        with pytest.raises(Refusal, match=r"link in entry.* is a link"):
            is_package(to_files(tmp_path / name))


@pytest.mark.parametrize(
    ("limit", "message"), [("SIZE_LIMIT", "too large"), ("MAX_FILE_COUNT", "too many files")]
)
def test_limits_are_enforced(directory, monkeypatch, limit, message):
    monkeypatch.setattr(code_package, limit, 2)
    with pytest.raises(Refusal, match=message):
        read_directory(directory)


def test_source_only_package_has_no_weights_binary_data_or_large_text(directory):
    with pytest.raises(Refusal, match=r"checkpoints/a\.pt"):
        read_directory(directory).check_source_only()
    read_directory(directory).replace_checkpoints(None).check_source_only()
    for content, message in (b"\0", "not plain"), (b"\xff", "not plain"), (b"0" * 10**6, "large"):
        (directory / "data.py").write_bytes(content)
        with pytest.raises(Refusal, match=rf"{message}.*data\.py"):
            read_directory(directory).replace_checkpoints(None).check_source_only()
    (directory / "mean.npy").write_bytes(b"\xff")
    with pytest.raises(Refusal, match=r"too large.*not UTF-8 text: mean\.npy"):
        read_directory(directory).replace_checkpoints(None).check_source_only()
    (directory / "data.py").write_bytes(b"")
    package = read_directory(directory).replace_checkpoints(None)
    package.files.update({f"{index:0250}": package.files["data.py"] for index in range(2000)})
    with pytest.raises(Refusal, match="too large"):
        package.check_source_only()


def test_checkpoints_can_be_replaced(directory):
    package = read_directory(directory).replace_checkpoints(directory / "models")
    assert list(package.files) == ["checkpoints/net.py", "models/net.py", ENTRY_FILE]
