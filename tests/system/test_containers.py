"""Predictions score the same in every container, and no pickled code runs."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import tarfile
import tracemalloc
import zipfile
import zlib
from compression import zstd
from functools import partial
from itertools import permutations

import inflate64
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from motionboard import Refusal
from motionboard.evaluator.formats import archive_members, archives
from motionboard.evaluator.formats.archives import open_arrays
from motionboard.evaluator.formats.checkpoint_detection import check_checkpoint
from motionboard.evaluator.formats.npy import NamedFile, is_npy, wrap_array
from motionboard.evaluator.multi_person.layout import group_arrays_by_scene
from motionboard.evaluator.scoring import check_headers, check_partial_archives
from motionboard.evaluator.stochastic.layout import read_layout
from tests.support.checkpoints import encode_torch
from tests.support.predictions import (
    encode_npy,
    encode_npz,
    get_refusal_message,
    predict_damped,
    predict_diverse_samples,
    predict_each_scene,
    score_predictions,
)


def to_tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def to_transposed_memory(arrays):
    return {name: array.swapaxes(1, 2).copy().swapaxes(1, 2) for name, array in arrays.items()}


def encode_tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def encode_zip(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def encode_deflate64_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            deflater = inflate64.Deflater()
            archive.writestr(name, deflater.deflate(content) + deflater.flush())
            # The central directory is written on closing, from these fields.
            entry = archive.getinfo(name)
            entry.compress_type, entry.file_size, entry.CRC = 9, len(content), zlib.crc32(content)
    return file.getvalue()


def encode_windows(benchmark, arrays, suffix=".npy", encode=encode_npy):
    return {
        f"{name}/{window_id.replace(':', '_')}{suffix}": encode(window)
        for name, array in arrays.items()
        for window_id, window in reversed([*zip(benchmark.scenes[name].ids, array, strict=True)])
    }


CONTAINERS = {
    "results.tar.gz": lambda b, a: gzip.compress(
        encode_tar({f"./results/{name}.npy": encode_npy(array) for name, array in a.items()}), 1
    ),
    "results.tar": lambda b, a: encode_tar({"all.npz": encode_npz(a), "args.pkl": b"settings"}),
    "results.npz.gz": lambda b, a: gzip.compress(encode_npz(a), 1),
    "dict.npy": lambda b, a: encode_npy(a),
    "protocol2.pkl": lambda b, a: pickle.dumps(a, 2),
    "protocol4.pkl": lambda b, a: pickle.dumps({"epoch": 3, "loss": np.float64(1), "test": a}, 4),
    "protocol5.pkl": lambda b, a: pickle.dumps(to_transposed_memory(a), 5),
    "ids.pkl": lambda b, a: pickle.dumps(
        {name: array[::-1] for name, array in a.items()}
        | {f"{name}.ids": b.scenes[name].ids[::-1] for name in a}
    ),
    "list.pkl": lambda b, a: pickle.dumps(list(a.values())),
    "tensors.pkl": lambda b, a: pickle.dumps(to_tensors(a)),
    "tensors.pt": lambda b, a: encode_torch(to_tensors(to_transposed_memory(a))),
    "legacy.pth": lambda b, a: encode_torch(to_tensors(a), _use_new_zipfile_serialization=False),
    "arrays.pt": lambda b, a: encode_torch(a),
    "positional.npz": lambda b, a: encode_npz({f"arr_{i}": x for i, x in enumerate(a.values())}),
    "windows.zip": lambda b, a: encode_zip(encode_windows(b, a)),
    "tensors.safetensors": lambda b, a: safetensors.torch.save(to_tensors(a), {"epoch": "3"}),
    "window_archives.tar": lambda b, a: encode_tar(
        encode_windows(b, a, ".npz", lambda window: encode_npz({"pred": window}))
    ),
    "window_tensors.zip": lambda b, a: encode_zip(
        encode_windows(b, a, ".pt", lambda window: encode_torch(torch.from_numpy(window)))
    ),
    "pickles.zip": lambda b, a: encode_zip(
        {f"{name}/data.pkl": pickle.dumps(array) for name, array in a.items()}
    ),
    "numbered.zip": lambda b, a: encode_zip(
        {f"{name}/pred_{i + 1}.npy": encode_npy(x) for name in a for i, x in enumerate(a[name])}
    ),
    "window_lists.pkl": lambda b, a: pickle.dumps({name: list(x) for name, x in a.items()}),
    "reversed_axes.npz": lambda b, a: encode_npz({name: x.T.copy() for name, x in a.items()}),
    "batch_axis.npz": lambda b, a: encode_npz({name: x[:, None] for name, x in a.items()}),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_container_scores_equal_array_scores(
    sealed_benchmark, stochastic_benchmark, tmp_path, name
):
    for benchmark, predict in (
        (sealed_benchmark, predict_damped),
        (stochastic_benchmark, lambda scene: predict_diverse_samples(scene)[:, 20]),
    ):
        arrays = predict_each_scene(benchmark, lambda scene: predict(scene).copy())  # noqa: B023
        (path := tmp_path / name).write_bytes(CONTAINERS[name](benchmark, arrays))
        assert check_checkpoint([NamedFile(name, path)]) is None
        check_headers(benchmark, [NamedFile(name, path)])
        check_partial_archives(benchmark, [NamedFile(name, path)])
        assert (
            score_predictions(benchmark, path).values == score_predictions(benchmark, arrays).values
        )


def test_frame_axis_may_precede_person_axis(sealed_benchmark):
    arrays = predict_each_scene(sealed_benchmark, predict_damped)
    swapped = {name: array.swapaxes(1, 2) for name, array in arrays.items()}
    assert (
        score_predictions(sealed_benchmark, swapped).values
        == score_predictions(sealed_benchmark, arrays).values
    )


def test_uploaded_torch_file_is_scored_as_predictions(server, board, owner):
    arrays = predict_each_scene(board, predict_damped)
    report = owner.upload_files(board, {"tensors.pt": encode_torch(to_tensors(arrays))})
    assert (report["status"], report["verified"]) == ("done", False)
    assert report["scores"][0]["value"] == pytest.approx(
        score_predictions(board, arrays).scores[0]["value"]
    )


def test_missing_window_is_named_in_the_error(sealed_benchmark, tmp_path):
    members = encode_windows(
        sealed_benchmark, {"park": predict_damped(sealed_benchmark.scenes["park"])}
    )
    members.popitem()
    (path := tmp_path / "windows.zip").write_bytes(encode_zip(members))
    assert (
        f"no array for the windows {sealed_benchmark.scenes['park'].ids[0]}."
        in get_refusal_message(sealed_benchmark, path)
    )


def read_arrays(path, content, size_limit=10**6):
    path.write_bytes(content)
    with open_arrays([NamedFile(path.name, path)], size_limit) as arrays:
        return [np.array(array.load()) for array in arrays]


def test_tensor_views_and_bfloat16_are_read(tmp_path):
    base = torch.linspace(-3, 3, 60).reshape(3, 4, 5)
    tensors = [base[1:, ::2, 3:], base[:, :1].expand(3, 7, 5), base.bfloat16()]
    arrays = read_arrays(tmp_path / "a.pt", encode_torch(tensors))
    for array, tensor in zip(arrays, tensors, strict=True):
        np.testing.assert_array_equal(array, tensor.float())


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_pickled_code_does_not_run(tmp_path):
    outer = Call(os.mkdir, str(tmp_path / "ran"))
    storage = Call(torch.storage._load_from_bytes, pickle.dumps(outer))
    inner = Call(torch._utils._rebuild_tensor_v2, storage, 0, (1,), (1,))
    for encode in pickle.dumps, encode_torch, encode_npy:
        for payload in outer, inner:
            with pytest.raises(Refusal, match="mkdir, which could run code"):
                read_arrays(tmp_path / "a", encode({"park": payload}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [(0, (5,), (1,)), (4, (1,), (1,)), (0, (2,), (-1,)), (0, (2,), (2**60,)), (0, (5,), (2**60,))],
)
def test_tensor_outside_its_storage_is_rejected(tmp_path, offset, shape, strides):
    storage = torch.zeros(4).__reduce_ex__(2)[1][0]
    tensor = Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides)
    with pytest.raises(Refusal, match="damaged"):
        read_arrays(tmp_path / "a.pt", encode_torch(tensor))


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda: encode_torch(torch.zeros(1).expand(10**6)), "too large"),
        (lambda: encode_tar({f"{n}.npy": b"" for n in range(101)}), "too many members"),
        (lambda: encode_zip({f"{n}.npy": b"" for n in range(101)}), "too many members"),
        (lambda: safetensors.torch.save({"a": torch.zeros(10**6)}), "too large"),
        (lambda: safetensors.torch.save({"a": torch.zeros(9)})[:-1], "truncated"),
        (lambda: encode_tar({"a.tar": encode_tar({"a.npz": encode_npz({"a": 1})})}), "2 levels"),
        (lambda: gzip.compress(gzip.compress(encode_npy(1))), "not a NumPy file"),
        (lambda: pickle.dumps([None] * 600_000), "holds over"),
    ],
)
def test_limits_apply_to_every_container(tmp_path, monkeypatch, encode, cause):
    monkeypatch.setattr(archive_members, "MAX_MEMBERS", 100)
    with pytest.raises(Refusal, match=cause):
        read_arrays(tmp_path / "a", encode())


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": partial(lzma.compress, preset=0),
    "zst": zstd.compress,
}
PACKERS = {
    **COMPRESSORS,
    **{
        f"tar.{suffix}": lambda content, compress=compress: compress(encode_tar({"a.npy": content}))
        for suffix, compress in COMPRESSORS.items()
    },
    **{
        f"zip {method}": lambda content, method=method: encode_zip({"a.npy": content}, method)
        for method in (8, 12, 14, 93)
    },
    "zip 9": lambda content: encode_deflate64_zip({"a.npy": content}),
}


@pytest.mark.parametrize("name", PACKERS)
def test_compressed_array_is_read_and_checked(tmp_path, name):
    array = np.tile(np.random.default_rng(0).random(3000, np.float32), (30, 1))
    content = PACKERS[name](encode_npy(array))
    np.testing.assert_array_equal(read_arrays(tmp_path / "a", content)[0], array)
    with pytest.raises(Refusal, match="too large"):
        read_arrays(tmp_path / "a", content, size_limit=array.nbytes // 2)
    with pytest.raises(Refusal, match="damaged"):
        read_arrays(tmp_path / "a", content[:200] + content[300:])


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_concatenated_streams_are_read_and_unknown_content_is_not_unpacked(tmp_path, suffix):
    compress, content = COMPRESSORS[suffix], encode_npy(np.arange(99.0))
    [array] = read_arrays(tmp_path / "a", compress(content[:200]) + compress(content[200:]))
    np.testing.assert_array_equal(array, np.arange(99.0))
    with pytest.raises(Refusal, match="not a NumPy file"):
        read_arrays(tmp_path / "a", compress(bytes(10**6)) * 100)


def test_deflate64_does_not_retain_its_input(tmp_path):
    content = PACKERS["zip 9"](encode_npy(np.random.default_rng(0).random(50_000)))
    tracemalloc.start()
    read_arrays(tmp_path / "a", content)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < len(content) / 4


def test_size_limit_counts_nested_data_once(tmp_path):
    content = gzip.compress(encode_tar({"a.pt": encode_torch(torch.zeros(200_000))}), 1)
    assert read_arrays(tmp_path / "a", content)[0].shape == (200_000,)


def test_slow_header_check_covers_only_the_first_array(sealed_benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "HEADER_CHECK_TIMEOUT_S", -1)
    park = predict_damped(sealed_benchmark.scenes["park"])
    file = NamedFile("a.tar.gz", tmp_path / "a.tar.gz")
    members = {"park.npy": encode_npy(park), "street.npy": encode_npy(park[:1, :, :27])}
    file.path.write_bytes(gzip.compress(encode_tar(members), 0))
    check_headers(sealed_benchmark, [file])
    assert "has 27 frames" in get_refusal_message(sealed_benchmark, file.path)
    file.path.write_bytes(gzip.compress(encode_tar(dict(reversed(members.items()))), 0))
    with pytest.raises(Refusal, match="has 27 frames"):
        check_headers(sealed_benchmark, [file])


def test_pickled_npy_is_not_validated_from_its_first_bytes(tmp_path):
    for value, expected in ({"park": np.ones(3)}, False), (np.ones(3), True):
        np.save(path := tmp_path / "a.npy", value)
        assert is_npy(NamedFile(path.name, path)) == expected


TENSOR_ENCODERS = {
    "zip": encode_torch,
    "legacy": partial(encode_torch, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save,
}


@pytest.mark.parametrize("name", TENSOR_ENCODERS)
def test_bfloat16_is_streamed_in_any_axis_order(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archives, "_MAX_PICKLE_BYTES", 10**5)
    monkeypatch.setattr(archives, "_MAX_LEGACY_HEADER_BYTES", 10**4)
    tensor = torch.rand(100, 100, 500).bfloat16().requires_grad_()
    (path := tmp_path / "a").write_bytes(TENSOR_ENCODERS[name]({"a": tensor}))
    tracemalloc.start()
    with open_arrays([NamedFile("a", path)], 10**8) as [array]:
        block = next(array.transpose((1, 0, 2)).iter_blocks(2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(block, tensor.detach()[:, :2].transpose(0, 1).float())
    assert peak < tensor.nbytes / 2


def test_cuda_tensor_and_old_pickle_protocols_are_read(tmp_path):
    legacy = TENSOR_ENCODERS["legacy"](torch.ones(3))
    on_cuda = legacy.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0")
    assert on_cuda != legacy
    for content in on_cuda, *(pickle.dumps({"a": np.ones(3)}, protocol) for protocol in (0, 1)):
        np.testing.assert_array_equal(read_arrays(tmp_path / "a", content), np.ones((1, 3)))


@pytest.mark.parametrize("name", TENSOR_ENCODERS)
def test_weights_are_never_read_as_predictions(sealed_benchmark, tmp_path, name):
    content = TENSOR_ENCODERS[name](torch.nn.Sequential(torch.nn.Conv2d(2, 2, 2)).state_dict())
    (path := tmp_path / "a.pt").write_bytes(content)
    assert check_checkpoint([NamedFile(path.name, path)])
    (path := tmp_path / "a.pt.gz").write_bytes(gzip.compress(content))
    assert "a model's weights" in get_refusal_message(sealed_benchmark, path)


def test_every_axis_order_is_read(sealed_benchmark):
    park = predict_damped(sealed_benchmark.scenes["park"])
    for order in permutations(range(5)):
        # The shape of this order equals the documented one, which has priority.
        if order != (0, 4, 2, 3, 1):
            layout = group_arrays_by_scene(
                sealed_benchmark, [wrap_array("park", park.transpose(order))]
            )
            assert np.array_equal(layout.scenes[0].predicted.load(), park), order


def test_samples_may_precede_windows(stochastic_benchmark):
    [scene] = stochastic_benchmark.scenes.values()
    samples = predict_diverse_samples(scene)
    motion = read_layout(scene, [wrap_array("all", samples.swapaxes(0, 1))]).predicted
    np.testing.assert_array_equal(next(motion.array.iter_blocks(2)), samples[:2])


def test_ambiguous_arrays_are_refused_with_the_cause(sealed_benchmark):
    park = predict_damped(sealed_benchmark.scenes["park"])
    message = get_refusal_message(sealed_benchmark, {"park": np.ones_like(park).swapaxes(3, 4)})
    assert "axes 1 and 3 (counted from 0) are interchangeable" in message
    assert "fits several scenes" in get_refusal_message(sealed_benchmark, {"arr_4": park})
    windows = {f"park_{index}": window for index, window in enumerate(park[:-1])}
    assert f"a series of {len(park) - 1} arrays" in get_refusal_message(sealed_benchmark, windows)


ONES = {"a": np.ones((2, 3), np.float32)}
INTACT_FILES = [
    encode_npy(ONES),
    pickle.dumps(ONES, 5),
    encode_torch(to_tensors(ONES), _use_new_zipfile_serialization=False),
    gzip.compress(encode_npy(ONES["a"]), mtime=0),
    encode_tar({"a.npy": encode_npy(ONES["a"])})[:1536],
    safetensors.torch.save(to_tensors(ONES)),
    *(pack(encode_npy(ONES["a"])) for name, pack in PACKERS.items() if "gz" not in name),
]


@settings(max_examples=500)
@given(content=st.sampled_from(INTACT_FILES), index=st.integers(0, 1535), byte=st.integers(0, 255))
def test_corrupt_container_raises_only_refusal(tmp_path_factory, content, index, byte):
    damaged = bytearray(content)
    damaged[index % len(content)] = byte
    try:
        arrays = read_arrays(tmp_path_factory.getbasetemp() / "damaged", damaged)
    except Refusal as error:
        message = str(error)
    else:
        assert sum(array.nbytes for array in arrays) <= 10**6
        return
    assert ". Expected " in message
