"""Reads a site's benchmark through a local cache, which follows the site's data hash."""

import hashlib
import json
import re
import shutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from motionboard.client.api import Client, Json, quote_path_segment
from motionboard.client.retry import ServerUnavailable
from motionboard.evaluator.benchmark import (
    MANIFEST_FILE,
    NAME_PATTERN,
    Benchmark,
    Split,
    get_download_name,
    read_manifest,
)
from motionboard.evaluator.errors import MotionboardError, NotFound
from motionboard.evaluator.formats.writing import write_atomically
from motionboard.evaluator.integrity import list_ground_truth_files
from motionboard.evaluator.registry import get_protocol
from motionboard.evaluator.sources import BenchmarkSource, get_cache_root, open_cached_benchmark

_INFO_FILE = "info.json"


def open_remote_source(home: Path, name: str, server: str) -> BenchmarkSource:
    """Return the source of the benchmark `name` of `server`. Files are downloaded on first use."""
    if not NAME_PATTERN.fullmatch(name):
        raise NotFound(f"There is no benchmark named {name!r}.")
    with Client(server) as client:
        root = get_cache_root(home, hashlib.sha256(client.server.encode()).hexdigest()[:16], name)
        try:
            info = _fetch_info(client, name)
        except ServerUnavailable as error:
            if not (root / _INFO_FILE).is_file():
                raise
            warnings.warn(
                f"{error} Only the cached splits of {name} without test futures can be used.",
                stacklevel=4,
            )
            info = json.loads((root / _INFO_FILE).read_bytes())
    directory = root / info["data_hash"]
    if not directory.is_dir() or not (root / _INFO_FILE).is_file():
        # The cache holds licensed motion, so other system users must not read it.
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(root / _INFO_FILE, lambda file: file.write(json.dumps(info).encode()))
        for outdated in set(root.glob("*/")) - {directory}:
            shutil.rmtree(outdated, ignore_errors=True)
    downloader = _Downloader(server, name, directory)
    return BenchmarkSource(
        name,
        get_protocol(info["protocol_spec"]),
        info["data_hash"],
        info["origin"],
        info["sealed"],
        info["window_counts"],
        {scene["name"]: scene["code"] for scene in info["scenes"]},
        directory,
        downloader.fetch_split_file,
        downloader.fetch_test_split,
    )


def _fetch_info(client: Client, name: str) -> Json:
    info: Json = client.call("GET", f"/benchmarks/{quote_path_segment(name)}")
    if "protocol_spec" not in info:
        raise MotionboardError(
            f"{client.server} runs an older Motionboard, which does not describe its protocols. "
            "Ask its host to upgrade, or download the splits with `motionboard inputs`."
        )
    for component in info["data_hash"], info["origin"], *(s["name"] for s in info["scenes"]):
        if not re.fullmatch(r"[^./\\:][^/\\:]*", component):
            raise MotionboardError(f"{client.server} sent {component!r}, which is no file name.")
    return info


@dataclass(frozen=True)
class _Downloader:
    server: str
    name: str
    directory: Path
    """The cache directory, which is named after the data hash."""

    @property
    def _test_directory(self) -> Path:
        """The directory of every cached file that holds test futures."""
        return self.directory / "test"

    def fetch_split_file(self, split: Split, futures: bool) -> Path:
        directory = self.directory
        if split == "test" and futures:
            self._require_test_futures()
            directory = self._test_directory
        if not (path := directory / get_download_name(split, futures=futures)).is_file():
            self._download(
                lambda client: client.inputs(
                    self.name, path, split=split, futures=futures, packed=True
                )
            )
        return path

    def fetch_test_split(self) -> Benchmark:
        self._require_test_futures()

        def download_files(client: Client, directory: Path) -> None:
            shutil.copyfile(self._test_directory / MANIFEST_FILE, directory / MANIFEST_FILE)
            for file in list_ground_truth_files(read_manifest(directory))[1:]:
                if (path := directory / file).parent != directory / "windows":
                    raise MotionboardError(f"{self.server} names {file!r}, outside windows/.")
                client.download_ground_truth(self.name, file, path)

        return open_cached_benchmark(
            self._test_directory,
            self.name,
            lambda directory: self._download(lambda client: download_files(client, directory)),
        )

    def _require_test_futures(self) -> None:
        """Ask the site at every use, and delete the cached test futures if it refuses."""
        self._test_directory.mkdir(exist_ok=True)
        with Client(self.server, progress=False) as client:
            try:
                path = self._test_directory / MANIFEST_FILE
                client.download_ground_truth(self.name, MANIFEST_FILE, path)
            except ServerUnavailable:
                raise
            except MotionboardError as error:
                shutil.rmtree(self._test_directory, ignore_errors=True)
                raise MotionboardError(
                    f"The test split cannot be used here, because {client.server} does not give "
                    f"its futures to this account. {error} Use the validation split, or submit "
                    "predictions to get test scores."
                ) from None

    def _download(self, download: Callable[[Client], object]) -> None:
        """Call `download`, and discard the cache if the site's data has changed meanwhile."""
        with Client(self.server, progress=sys.stderr.isatty()) as client:
            download(client)
            if _fetch_info(client, self.name)["data_hash"] != self.directory.name:
                shutil.rmtree(self.directory, ignore_errors=True)
                raise MotionboardError(f"{self.name} changed during the download. Try again.")
