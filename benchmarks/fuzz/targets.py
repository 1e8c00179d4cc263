"""The fuzz targets: each reader with valid inputs, built in a directory of its own."""

import asyncio
import bz2
import gzip
import io
import json
import lzma
import math
import pickle
import shutil
import tarfile
import zipfile
import zlib
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from compression import zstd
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2
import inflate64
import numpy as np
import onnx
import safetensors.torch
import torch
from onnx import helper

from benchmarks import small_data
from benchmarks.fuzz import host_targets
from benchmarks.fuzz.harness import Input, Target
from motionboard.app.application import create_app
from motionboard.evaluator.baselines import predict_parameter_free
from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.checkpoint_detection import check_checkpoint
from motionboard.evaluator.formats.code_package import ENTRY_FILE, open_package
from motionboard.evaluator.formats.extraction import Extractor
from motionboard.evaluator.formats.inputs import read_inputs
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.scoring import check_headers, score_files
from motionboard.migrations import upgrade_schema
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.checkpoints.state_dicts import read_state_dicts, write_weights
from motionboard.models.factory import build_network
from motionboard.models.inference.onnx_cost import count_parameters
from motionboard.models.inference.onnx_files import read_graph
from motionboard.models.registry import MODELS
from motionboard.store.accounts import tokens, users
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.worker.sandbox.prediction_writer import write_predictions

TARGETS: dict[str, Callable[[Path], Target]] = {
    "custom-toml": host_targets.build_custom_toml_target,
    "mocap": host_targets.build_mocap_target,
    "custom-recordings": host_targets.build_custom_recordings_target,
    "backups": host_targets.build_backups_target,
}


def _register_target(build_target: Callable[[Path], Target]) -> Callable[[Path], Target]:
    TARGETS[
        build_target.__name__.removeprefix("build_").removesuffix("_target").replace("_", "-")
    ] = build_target
    return build_target


def _capture_bytes(write: Callable[[io.BytesIO], object]) -> bytes:
    write(stream := io.BytesIO())
    return stream.getvalue()


def _encode_npz(arrays: dict[str, Any]) -> bytes:
    return _capture_bytes(lambda stream: np.savez(stream, **arrays))


def _encode_zip(members: dict[str, bytes], method: int) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            # A ZipInfo has a fixed date, so that a seed always gives the same cases.
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return stream.getvalue()


def _encode_tar(members: dict[str, bytes]) -> bytes:
    with tarfile.TarFile(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def _encode_deflate64_zip(name: str, content: bytes) -> bytes:
    deflater = inflate64.Deflater()
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, deflater.deflate(content) + deflater.flush())
        # The central directory is written on closing, from these fields.
        entry = archive.getinfo(name)
        entry.compress_type, entry.file_size, entry.CRC = 9, len(content), zlib.crc32(content)
    return stream.getvalue()


def _score_file(benchmark: Benchmark, file: NamedFile) -> None:
    if check_checkpoint([file]):
        return
    check_headers(benchmark, [file])
    scores = score_files(benchmark, [file], lambda done, total: None).scores
    assert all(math.isfinite(score["value"]) for score in scores), "a score is not finite"


def _build_scoring_target(benchmark: Benchmark) -> Target:
    name, scene = next(iter(benchmark.scenes.items()))
    sample = np.load(benchmark.sample_path)[name]
    bodies = benchmark.protocol.count_predicted_bodies(scene.persons)
    future = np.broadcast_to(sample, (len(scene), bodies, *sample.shape[2:])).astype(np.float16)
    npy = _capture_bytes(partial(np.save, arr=future))
    tar = _encode_tar({f"run/{name}.npy": npy})
    tensors = {name: torch.from_numpy(future)}
    valid = {
        "sample.npz": benchmark.sample_path.read_bytes(),
        f"{name}.npy": npy,
        f"{name}.json": json.dumps(future.astype(float).round(3).tolist()).encode(),
        "folder.zip": _encode_zip({f"run/{name}.npy": npy}, zipfile.ZIP_STORED),
        "lzma.zip": _encode_zip({f"{name}.npy": npy}, zipfile.ZIP_LZMA),
        "deflate64.zip": _encode_deflate64_zip(f"{name}.npy", npy),
        "windows.npz": _encode_npz({f"{name}/{i}": window for i, window in enumerate(future)}),
        "transposed.npz": _encode_npz({name: future.swapaxes(0, 2)}),
        "results.tar.xz": lzma.compress(tar, preset=0),
        "results.tar.zst": zstd.compress(tar),
        f"{name}.npy.bz2": bz2.compress(npy, 1),
        "tensors.safetensors": safetensors.torch.save({name: tensors[name].contiguous()}),
        "ids.npz": _encode_npz({name: future[::-1], f"{name}.ids": scene.ids[::-1]}),
        "observed.npz": _encode_npz({name: future[::-1], f"{name}.observed": scene.observed[::-1]}),
        "results.tar": tar,
        "results.tar.gz": gzip.compress(tar, 1, mtime=0),
        f"{name}.npy.gz": gzip.compress(npy, 1, mtime=0),
        "dict.npy": _capture_bytes(partial(np.save, arr=np.array({name: future}))),
        **{f"arrays{number}.pkl": pickle.dumps({name: future}, number) for number in (2, 4, 5)},
        "tensors.pkl": pickle.dumps(tensors),
        "tensors.pt": _capture_bytes(partial(torch.save, tensors)),
        "legacy.pt": _capture_bytes(
            partial(torch.save, tensors, _use_new_zipfile_serialization=False)
        ),
    }
    return Target(partial(_score_file, benchmark), list(map(Input._make, valid.items())))


@_register_target
def build_multi_person_target(directory: Path) -> Target:
    return _build_scoring_target(
        import_mi_motion(small_data.write_raw_directory(directory), directory, "fuzz", sealed=False)
    )


@_register_target
def build_stochastic_target(directory: Path) -> Target:
    return _build_scoring_target(
        PRESETS["humaneva"].import_dataset(
            small_data.write_small_archive(directory), directory, "fuzz", sealed=False
        )
    )


@_register_target
def build_custom_predictions_target(directory: Path) -> Target:
    return _build_scoring_target(host_targets.create_custom_benchmark(directory))


@_register_target
def build_raw_recordings_target(directory: Path) -> Target:
    raw_directory = small_data.write_raw_directory(directory)
    [recording] = raw_directory.glob("S0/*")

    def read(file: NamedFile) -> None:
        recording.unlink()
        shutil.copy(file.path, recording)
        with TemporaryDirectory(dir=directory) as home:
            import_mi_motion(raw_directory, Path(home), "fuzz", sealed=False)

    return Target(read, [Input(recording.name, recording.read_bytes())])


@_register_target
def build_archives_target(directory: Path) -> Target:
    def read(file: NamedFile) -> None:
        with TemporaryDirectory(dir=directory) as home:
            PRESETS["humaneva"].import_dataset(file.path, Path(home), "fuzz", sealed=False)

    return Target(
        read, [Input("takes.npz", small_data.write_small_archive(directory).read_bytes())]
    )


def _build_package_inputs() -> list[Input]:
    members = {ENTRY_FILE: b"import lab.model\n", "lab/model.py": b"WIDTH = 8\n" * 20}
    return [
        Input("code.zip", _encode_zip(members, zipfile.ZIP_DEFLATED)),
        Input("code.tar", _encode_tar(members)),
        Input("code.tar.gz", gzip.compress(_encode_tar(members), mtime=0)),
    ]


@_register_target
def build_code_packages_target(directory: Path) -> Target:
    def read(file: NamedFile) -> None:
        with open_package([file]) as package, TemporaryDirectory(dir=directory) as output:
            if package is None:
                raise Refusal("The file is not a code package.")
            package.compute_hash()
            package.extract(Path(output))

    return Target(read, _build_package_inputs())


@_register_target
def build_dataset_uploads_target(directory: Path) -> Target:
    def read(file: NamedFile) -> None:
        with TemporaryDirectory(dir=directory) as output:
            extractor = Extractor(Path(output, "files"), Path(output, "spool"), 10**7, lambda: None)
            extractor.add_file(file)

    return Target(read, _build_package_inputs())


@_register_target
def build_inputs_target(directory: Path) -> Target:
    def read(file: NamedFile) -> None:
        inputs = read_inputs(file)
        write_predictions(
            inputs,
            list(inputs.scenes),
            lambda observed, _: predict_parameter_free(
                "constant-velocity", inputs.protocol, observed
            ),
            lambda done, total: None,
            io.BytesIO(),
        )

    benchmarks = (
        import_mi_motion(
            small_data.write_raw_directory(directory), directory, "groups", sealed=False
        ),
        PRESETS["humaneva"].import_dataset(
            small_data.write_small_archive(directory), directory, "solo", sealed=False
        ),
        host_targets.create_custom_benchmark(directory),
    )
    return Target(
        read, [Input("inputs.npz", b.get_download_path().read_bytes()) for b in benchmarks]
    )


def _build_torch_inputs(weights: dict[str, torch.Tensor]) -> list[Input]:
    content = {"model": weights, "epoch": 3, "options": Namespace(rate=np.float64(0.1))}
    save_legacy = partial(torch.save, content, _use_new_zipfile_serialization=False)
    return [
        Input("new.pt", _capture_bytes(partial(torch.save, content))),
        Input("old.pt", _capture_bytes(save_legacy)),
    ]


def _build_small_weights() -> dict[str, torch.Tensor]:
    return {"net.weight": torch.nn.Parameter(torch.ones(2, 3)), "net.bias": torch.arange(2.0)}


def _check_and_read(read: Callable[[NamedFile], object], file: NamedFile) -> None:
    if not check_checkpoint([file]):
        raise Refusal("The file is not a checkpoint.")
    read(file)


@_register_target
def build_weight_files_target(directory: Path) -> Target:
    write_weights(path := directory / "w.safetensors", _build_small_weights(), {"model": "small"})
    valid = [*_build_torch_inputs(_build_small_weights()), Input(path.name, path.read_bytes())]
    return Target(partial(_check_and_read, read_state_dicts), valid)


@_register_target
def build_plain_pickles_target(directory: Path) -> Target:
    content = {"model": _build_small_weights(), "errors": np.arange(3.0)}
    valid = [Input("w.pkl", pickle.dumps(content, protocol)) for protocol in (2, 4, 5)]
    return Target(partial(_check_and_read, read_state_dicts), valid)


@_register_target
def build_architectures_target(directory: Path) -> Target:
    """Use a whole network's tensors, each a view of one number so that the file stays small."""
    weights = build_network(MODELS["socialtgcn.paper-no-social"]).state_dict()
    views = {name: t.new_ones(()).expand(t.shape) for name, t in weights.items()}
    return Target(partial(_check_and_read, load_network), _build_torch_inputs(views))


@_register_target
def build_onnx_files_target(directory: Path) -> Target:
    (data := directory / "model.onnx.data").write_bytes(bytes(12))
    external = onnx.numpy_helper.from_array(np.zeros(3, np.float32), "shift")
    onnx.external_data_helper.set_external_data(external, data.name, offset=0, length=12)
    external.ClearField("raw_data")
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", 3]) for n in "xy")
    add = helper.make_graph(
        [helper.make_node("Add", ["x", "shift"], ["y"])], "add", [], [y], [external]
    )
    choice = helper.make_node("If", ["yes"], ["y"], then_branch=add, else_branch=add)
    yes = onnx.numpy_helper.from_array(np.array(True), "yes")
    model = helper.make_model(helper.make_graph([choice], "model", [x], [y], [yes]))

    def read(file: NamedFile) -> None:
        count_parameters(read_graph(file, [NamedFile(data.name, data)]))

    return Target(partial(_check_and_read, read), [Input("model.onnx", model.SerializeToString())])


@_register_target
def build_forms_target(directory: Path) -> Target:
    """Post multipart bodies to the web application, which runs in this process."""
    benchmark = import_mi_motion(
        small_data.write_raw_directory(directory), directory, "fuzz", sealed=False
    )
    settings = Settings(home=directory, scores_per_day=10**6, refusals_per_day=10**6)
    upgrade_schema((site := Site(settings)).engine)
    token = tokens.create_api_token(site, users.add_user(site, "fuzz", "any password"), "fuzz")
    site.engine.dispose()
    headers = {
        "Authorization": f"Bearer {token}",
        "Content-Type": "multipart/form-data; boundary=b0",
    }
    url = f"http://127.0.0.1/api/v1/benchmarks/{benchmark.name}/submissions"
    # Created after the fork, so that each child has its own connections.
    transport = cache(lambda: httpx2.ASGITransport(create_app(Site(settings))))

    async def iterate_chunks(body: bytes) -> AsyncIterator[bytes]:
        size = 40 + len(body) % 1000
        for start in range(0, len(body), size):
            yield body[start : start + size]

    async def post(body: bytes) -> None:
        async with httpx2.AsyncClient(transport=transport(), trust_env=False) as client:
            response = await client.post(url, content=iterate_chunks(body), headers=headers)
        assert not response.is_server_error, response.text
        assert not any(directory.glob("incoming/*")), "incoming/ is not empty"
        if response.is_client_error:
            raise Refusal(response.json()["detail"])

    fields = {"method": "Mine", "description": "Two\nlines", "private": "true"}
    park = _capture_bytes(
        partial(np.save, arr=np.load(benchmark.sample_path)["park"].astype(np.float16))
    )
    form = httpx2.Request(
        "POST", url, headers=headers, data=fields, files={"files": ("park.npy", park)}
    )
    return Target(
        lambda file: asyncio.run(post(file.path.read_bytes())), [Input("form", form.read())]
    )
