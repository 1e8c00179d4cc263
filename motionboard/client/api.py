"""`Client`, the Python interface to the REST API."""

import io
import math
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import quote

import httpx2
import numpy as np

from motionboard.client.packages import open_upload
from motionboard.client.retry import Conflict, RetryPolicy, ServerUnavailable, ServerUnreachable
from motionboard.client.upload import ResumableUpload
from motionboard.evaluator.errors import MotionboardError, NotFound, Refusal
from motionboard.evaluator.formats.code_package import ENTRY_FILE
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.formats.writing import write_atomically
from motionboard.evaluator.protocol import Floats
from motionboard.evaluator.seeds import SeedPredictions
from motionboard.progress import show_progress_bar

Json = dict[str, Any]

_RESUMABLE_THRESHOLD_BYTES = 32_000_000
_ERRORS_BY_STATUS: dict[int, type[MotionboardError]] = {
    404: NotFound,
    409: Conflict,
    413: Refusal,
    422: Refusal,
    507: MotionboardError,
}


class Client:
    """A client of a Motionboard server. Methods return the JSON of its REST API.

    `token` defaults to `MOTIONBOARD_TOKEN`. Failures raise `MotionboardError`, or its subclass
    `Refusal` if the server rejects a submission's files.
    """

    def __init__(self, server: str, token: str | None = None, *, progress: bool = True) -> None:
        if not server.startswith(("http://", "https://")):
            raise MotionboardError("The server's address must start with http:// or https://.")
        token = (token or os.environ.get("MOTIONBOARD_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise MotionboardError("The API token contains invalid characters. Copy it again.")
        self.server = server.rstrip("/").removesuffix("/api/v1")
        self._progress = progress
        with self._translate_connection_errors():
            self._http = httpx2.Client(
                base_url=f"{self.server}/api/v1",
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=httpx2.Timeout(120, connect=10),
                # Loading the certificates is slow, and plain HTTP does not need them.
                verify=server.startswith("https"),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._http.close()

    def submit(
        self,
        benchmark: str,
        predictions: SeedPredictions,
        *,
        method: str,
        description: str = "",
        paper_url: str = "",
        code_url: str = "",
        private: bool = False,
        anonymous: bool = False,
        seeds: bool = False,
        reproduce: bool = False,
        seed_count: int = 1,
        wait: bool = True,
    ) -> Json:
        """Upload a code package, a checkpoint, or predictions: paths, or arrays by scene.

        With `seeds`, `predictions` is a list with one of those for each seed of the method.
        With `reproduce`, the site trains the package's source code, with `seed_count` seeds.
        The upload is retried after a dropped connection. Repeating the call resumes a large upload.
        """
        self._require_token("Submitting")
        fields: Json = {
            "method": method,
            "description": description,
            "paper_url": paper_url,
            "code_url": code_url,
            "private": private,
            "anonymous": anonymous,
        }
        path = f"/benchmarks/{quote_path_segment(benchmark)}"
        with (
            open_upload(predictions, seeds=seeds, reproduce=reproduce) as (files, is_code),
            show_progress_bar("Uploading", enabled=self._progress) as report_progress,
        ):
            if not files:
                raise NotFound(f"There is no prediction file, archive or {ENTRY_FILE} to upload.")
            # A site rejects fields that its release does not know, so defaults are omitted.
            flags = {"seeds": seeds, "code": is_code, "reproduce": reproduce}
            fields |= {name: True for name, is_set in flags.items() if is_set}
            if seed_count != 1:
                fields["seed_count"] = seed_count
            total = sum(file.path.stat().st_size for file in files)
            if total < _RESUMABLE_THRESHOLD_BYTES:
                submission = self._post_multipart(
                    f"{path}/submissions",
                    fields,
                    files,
                    lambda sent_bytes: report_progress(sent_bytes, total),
                )
            else:
                upload = ResumableUpload(files, self.call, report_progress, self._print_status)
                submission = upload.submit(f"{path}/uploads", fields)
        self._print_status(f"Accepted as {self.server}/submissions/{submission['id']}")
        return self.wait(submission["id"]) if wait else submission

    def wait(self, submission_id: int, *, timeout: float | None = None) -> Json:
        """Return the submission once it is scored, retrying while the server restarts.

        With `progress`, the log of a reproduction is printed to standard error as it grows.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        path = f"/submissions/{submission_id}?wait=1"
        subject, state, previous_message = f"Submission {submission_id}", "", ""
        with show_progress_bar("Scoring", enabled=self._progress) as report_progress:
            fraction, log_offset = None, 0
            while time.monotonic() < deadline:
                submission = self._get_with_retry(path, subject, deadline)
                if self._progress and submission.get("run_id") and not submission["reference"]:
                    log_offset = self._print_run_log(submission["run_id"], log_offset)
                if submission["status"] == "done" and fraction is not None:
                    report_progress(100, 100)
                if submission["status"] not in ("queued", "running"):
                    return require_scored(submission)
                position = submission["queue_position"]
                activity = "being trained" if submission.get("training") else "being scored"
                state = f"number {position} in the queue" if position else activity
                message = f"{subject}: {'. '.join(filter(None, [state, submission.get('delay')]))}"
                if message != previous_message:
                    self._print_status(message)
                previous_message = message
                if (fraction := submission.get("fraction_done")) is not None:
                    report_progress(round(100 * fraction), 100)
        raise MotionboardError(f"Submission {submission_id} is still {state} after {timeout} s.")

    def submission(self, submission_id: int) -> Json:
        submission: Json = self.call("GET", f"/submissions/{submission_id}")
        return submission

    def leaderboard(self, benchmark: str, **query: str | int | bool) -> Json:
        """Return a leaderboard. `query` takes the route's parameters, such as scene and metric."""
        board: Json = self.call(
            "GET", f"/benchmarks/{quote_path_segment(benchmark)}/leaderboard", params=query
        )
        return board

    def compare(self, benchmark: str, ids: Sequence[int], **query: str | int | bool) -> Json:
        """Return paired differences of two to six submissions. `query` takes scene and metric."""
        path = f"/benchmarks/{quote_path_segment(benchmark)}/comparison"
        comparison: Json = self.call("GET", path, params={"id": list(ids), **query})
        return comparison

    def windows(self, benchmark: str, ids: Sequence[int]) -> Json:
        """Return, by scene, the windows of these submissions that can be viewed and steered."""
        path = f"/benchmarks/{quote_path_segment(benchmark)}/windows"
        windows: Json = self.call("GET", path, params={"id": list(ids)})
        return windows

    def steer(
        self, submission_id: int, *, scene: str, index: int, sample: int, offsets: Sequence[float]
    ) -> Floats:
        """Return one sample, (frames, joints, 3), moved by `offsets` along latent directions."""
        self._require_token("Steering")
        request = {"scene": scene, "index": int(index), "sample": int(sample)}
        body = request | {"offsets": list(map(float, offsets))}
        response = self.call("POST", f"/submissions/{submission_id}/steer", json=body)
        return np.array(response["motion"], np.float32)

    def inputs(
        self,
        benchmark: str,
        path: str | os.PathLike[str],
        *,
        split: str = "test",
        futures: bool = False,
        packed: bool = False,
    ) -> Path:
        """Download a split as an .npz file, which is written atomically.

        With `packed`, it may be in the smaller layout that only the library reads.
        """
        url = f"/benchmarks/{quote_path_segment(benchmark)}/inputs"
        query: dict[str, str | int] = {"split": split, "futures": futures, "packed": packed}
        return self._download_file(url, query, Path(path))

    def download_ground_truth(self, benchmark: str, file: str, path: Path) -> Path:
        """Download a `file` that scoring reads. This needs access to the test futures."""
        url = f"/benchmarks/{quote_path_segment(benchmark)}/ground-truth"
        return self._download_file(url, {"file": file}, path)

    def start_run(
        self,
        benchmark: str,
        model: str,
        *,
        seeds: Sequence[int] = (),
        settings: Mapping[str, float] | None = None,
    ) -> Json:
        """Train a built-in model, as an admin. A better result replaces its reference entry."""
        self._require_token("Training")
        request = {"model": model, "seeds": list(seeds), "settings": dict(settings or {})}
        run: Json = self.call(
            "POST", f"/benchmarks/{quote_path_segment(benchmark)}/runs", json=request
        )
        return run

    def run(self, run_id: int) -> Json:
        """Return a training run's status and progress."""
        return self._get_with_retry(f"/runs/{run_id}", f"Run {run_id}")

    def weights(
        self, run_id: int, path: str | os.PathLike[str], *, seed: int | None = None
    ) -> Path:
        """Download a finished run's weights, by default those of its first seed."""
        query = {} if seed is None else {"seed": seed}
        return self._download_file(f"/runs/{run_id}/weights", query, Path(path))

    def call(self, verb: str, path: str, **request: Any) -> Any:
        """Request any route under /api/v1, as in `call("POST", "/submissions/7/publish")`."""
        with self._translate_connection_errors():
            response = self._http.request(verb, path, **request)
        self._raise_for_status(response)
        return response.json() if response.content else None

    def _require_token(self, action: str) -> None:
        if "Authorization" not in self._http.headers:
            raise MotionboardError(
                f"{action} needs an API token. Create one at {self.server}/account, and set "
                "MOTIONBOARD_TOKEN to it."
            )

    def _get_with_retry(self, path: str, subject: str, deadline: float = math.inf) -> Json:
        retry_policy = RetryPolicy(subject, self._print_status, deadline)
        while True:
            try:
                response: Json = self.call("GET", path)
                return response
            except ServerUnavailable as error:
                retry_policy.wait_or_raise(error)

    def _post_multipart(
        self,
        path: str,
        fields: Json,
        files: Sequence[NamedFile],
        report_progress: Callable[[int], None],
    ) -> Json:
        """Upload `files` in one request, with an idempotency key that makes retries safe."""
        headers = {"Idempotency-Key": secrets.token_hex(16)}

        def post_files() -> Json:
            with _open_counting_files(files, report_progress) as parts:
                response: Json = self.call("POST", path, data=fields, files=parts, headers=headers)
            return response

        advice = "It may have arrived: see your submissions."
        return RetryPolicy("The upload", self._print_status).call_with_retry(post_files, advice)

    def _print_run_log(self, run_id: int, offset: int) -> int:
        """Print the log from `offset`, and return the next offset. Request errors are ignored."""
        try:
            return print_run_log(self.call("GET", f"/runs/{run_id}/log", params={"offset": offset}))
        except MotionboardError:
            return offset

    def _print_status(self, message: str) -> None:
        if self._progress:
            print(message, file=sys.stderr)

    def _download_file(self, url: str, query: Mapping[str, str | int], path: Path) -> Path:
        with (
            self._translate_connection_errors(),
            self._http.stream("GET", url, params=query) as response,
            show_progress_bar("Downloading", enabled=self._progress) as report_progress,
        ):
            self._raise_for_status(response)
            total = int(response.headers.get("content-length", 0))

            def write_body(file: BinaryIO) -> None:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    report_progress(response.num_bytes_downloaded, total)

            write_atomically(path, write_body)
        return path

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            connect_errors = httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL
            error_type = (
                ServerUnreachable if isinstance(error, connect_errors) else ServerUnavailable
            )
            raise error_type(f"No answer from {self.server}: {error}.") from None

    def _raise_for_status(self, response: httpx2.Response) -> None:
        content_type = response.headers.get("content-type", "")
        if response.is_success and not content_type.startswith("text/html"):
            return
        response.read()
        detail = (
            response.json().get("detail") if content_type.startswith("application/json") else None
        )
        if detail is None:
            hint = (
                f"It points to {response.headers['location']}"
                if response.has_redirect_location
                else "The site may be restarting. Try again shortly."
                if response.is_server_error
                else "Is that the address of a Motionboard's home page?"
            )
            detail = (
                f"{self.server} answered {response.status_code} {response.reason_phrase}. {hint}"
            )
        default_error = ServerUnavailable if response.is_server_error else MotionboardError
        raise _ERRORS_BY_STATUS.get(response.status_code, default_error)(detail)


def print_run_log(log: Json) -> int:
    """Print a part of a run's log to standard error, and return the offset of the next part."""
    if log["skipped_bytes"]:
        print(f"[{log['skipped_bytes']:,} bytes of output were not kept]", file=sys.stderr)
    print(log["text"], end="", file=sys.stderr, flush=True)
    return int(log["next_offset"])


def require_scored(submission: Json) -> Json:
    """Return the finished `submission` if it has scores, and otherwise raise its error."""
    if submission["status"] == "failed":
        raise Refusal(submission["error"])
    if submission["status"] == "cancelled":
        raise MotionboardError(f"Submission {submission['id']} was cancelled.")
    return submission


def quote_path_segment(name: str) -> str:
    return quote(name, safe="")


@contextmanager
def _open_counting_files(
    files: Sequence[NamedFile], report_progress: Callable[[int], None]
) -> Iterator[list[tuple[str, tuple[str, _CountingFile]]]]:
    sent_bytes = 0

    def count_bytes(size: int) -> None:
        nonlocal sent_bytes
        sent_bytes += size
        report_progress(sent_bytes)

    with ExitStack() as stack:
        yield [
            ("files", (file.name, stack.enter_context(_CountingFile(file.path, count_bytes))))
            for file in files
        ]


class _CountingFile(io.FileIO):
    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(path)
        self._on_read = on_read

    def read(self, size: int | None = -1, /) -> bytes:
        # httpx requests 64 KB but sends whatever it gets, and larger chunks upload faster.
        chunk = super().read(2**20 if size and size > 0 else -1)
        self._on_read(len(chunk))
        return chunk
