"""The fuzzer, a quick run of it, and regression tests for the failures that it found."""

import io
import mmap
import os
import pickle
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from benchmarks.fuzz.harness import CaseLimits, Input, Target, fuzz_target
from motionboard import Refusal
from motionboard.evaluator.formats.archives import open_arrays
from motionboard.evaluator.formats.npy import NamedFile, read_npy
from motionboard.evaluator.formats.pickle_validation import check_pickle
from motionboard.evaluator.stochastic.videopose3d import read_archive
from motionboard.models.checkpoints.state_dicts import read_state_dicts
from motionboard.models.inference import onnx_files
from tests.support.checkpoints import build_graph, encode_torch
from tests.support.predictions import encode_npy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the resource limits need Linux")


def test_quick_fuzz_run_finds_no_failure():
    command = sys.executable, "-m", "benchmarks.fuzz", "--cases", "60"
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    # Both outcomes must occur, or the mutations fail at a checksum or change nothing.
    assert " 0 refused" not in process.stdout
    assert all(int(line.split()[1]) > 1 for line in process.stdout.splitlines()[1:]), process.stdout


def raise_refusal(message):
    raise Refusal(message)


def raise_refusal_from_memory_error():
    try:
        bytearray(2**32)
    except MemoryError:
        raise Refusal("It is damaged.") from None


def allocate_and_free_memory():
    # Use mmap, since the heap may have enough free memory from earlier tests.
    mmap.mmap(-1, 60 * 2**20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda: raise_refusal("It is damaged."), "refused"),
        (lambda: raise_refusal(" "), "no message"),
        (lambda: {}["key"], "exception"),
        (sys.exit, "exception"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "crash"),
        (lambda: os._exit(0), "crash"),
        (lambda: sum(range(10**12)), "hang"),
        (lambda: time.sleep(60), "hang"),
        (lambda: bytearray(2**32), "memory"),
        (raise_refusal_from_memory_error, "memory"),
        (allocate_and_free_memory, "memory"),
    ],
)
def test_harness_detects_each_failure_kind_and_continues(tmp_path, fail, kind):
    valid = Input("a", bytes(range(200)))
    target = Target(lambda file: file.path.read_bytes() == valid.content or fail(), [valid])
    results = fuzz_target(
        target, tmp_path, CaseLimits(40, 0.1 if kind == "hang" else 3), seed=0, cases=3, seconds=9
    )
    assert results.counts == {"read": 1, kind: 2}


def test_harness_reports_a_rejected_valid_input(tmp_path):
    target = Target(lambda file: raise_refusal("No."), [Input("a", b"valid")])
    results = fuzz_target(target, tmp_path, CaseLimits(), seed=0, cases=2, seconds=9)
    assert results.counts == {"valid refused": 1, "refused": 1}


@pytest.fixture
def save_file(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content)
        return NamedFile(name, tmp_path / name)

    return save


@pytest.mark.parametrize(
    ("shape", "descr", "size"),
    [
        ((True,), "<f4", 4),
        ((1,) * 70, "<f4", 4),
        ((2**62, 4, 0), "<f4", 0),
        ((2**40,), "<U0", 0),
        ((2,), "(3,)<f4", 24),
    ],
)
def test_invalid_npy_header_is_rejected(save_file, shape, descr, size):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    with pytest.raises(Refusal, match="damaged header"):
        read_npy(save_file("a.npy", stream.getvalue() + bytes(size)))


def test_out_of_range_member_offset_in_nested_archive_is_rejected(save_file):
    with zipfile.ZipFile(inner := io.BytesIO(), "w") as archive:
        archive.writestr("a.npy", encode_npy(np.ones(2)))
        archive.infolist()[0].header_offset = 2**64 - 1
    with zipfile.ZipFile(outer := io.BytesIO(), "w") as archive:
        archive.writestr("a.npz", inner.getvalue())
    file = save_file("a.zip", outer.getvalue())
    with pytest.raises(Refusal, match="damaged"), open_arrays([file], 10**6):
        pass


def build_dict_pickle(instructions):
    return b"\x80\x02}" + instructions + b"Ns."


HOSTILE_PICKLES = {
    "a huge memo index": (build_dict_pickle(b"Nr\xff\xff\xff\x7f"), "damaged"),
    "a false length": (build_dict_pickle(b"\x96" + (2**45).to_bytes(8, "little")), "damaged"),
    "a false frame": (build_dict_pickle(b"\x95" + (2**45).to_bytes(8, "little") + b"N"), "damaged"),
    "2^60 leaves": (build_dict_pickle(b"N" + b"q\x00h\x00\x86" * 60), "repeats its values"),
    "a deep tuple": (build_dict_pickle(b"N" + b"\x85" * 10**6), "over 100 deep"),
    "a list filled after it is shared": (b"\x80\x02]q\x00h\x00a.", "contains itself"),
}


@pytest.mark.parametrize("name", HOSTILE_PICKLES)
def test_hostile_pickle_is_rejected_before_unpickling(save_file, name):
    hostile, cause = HOSTILE_PICKLES[name]

    def encode_zip(members):
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            for member, content in members.items():
                archive.writestr(member, content)
        return stream.getvalue()

    legacy_file = encode_torch({}, _use_new_zipfile_serialization=False)
    legacy_file = legacy_file.replace(b"\x80\x02}q\x00.", hostile)

    class Storage:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (legacy_file,)

    for content in (
        encode_zip({"a/data.pkl": hostile, "a/version": b"3\n"}),
        legacy_file,
        b"\x80\x02ctorch._utils\n_rebuild_parameter\n" + hostile[2:],
        pickle.dumps([torch.ones(1), Storage()]),
    ):
        with pytest.raises(Refusal, match=cause):
            read_state_dicts(save_file("a.pt", content))
    header = encode_npy(np.array(None))[:128]
    with pytest.raises(Refusal, match="damaged") as raised:
        read_archive(save_file("a.npz", encode_zip({"positions_3d.npy": header + hostile})).path)
    assert not isinstance(raised.value.__context__, MemoryError)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_valid_pickle_passes_validation(protocol):
    shared = {"numbers": [*range(3000)], "set": {1, 2}, "array": np.ones((2, 3)), "n": 10**99}
    content = pickle.dumps([shared, (shared, frozenset("ab")), bytearray(70_000), Path()], protocol)
    check_pickle(stream := io.BytesIO(content + b"more"), 10**4)
    assert stream.read() == b"more"
    with pytest.raises(pickle.UnpicklingError, match="over 1,000 values"):
        check_pickle(io.BytesIO(content), 1000)


@pytest.mark.filterwarnings("ignore")
def test_unsupported_tensors_are_named_in_the_error(save_file):
    dense = torch.ones(2, 2)
    for unsupported in (
        dense.to_sparse(),
        dense.to("meta"),
        torch.quantize_per_tensor(dense, 1, 0, torch.qint8),
        dense.clone().view(torch.float4_e2m1fn_x2),
    ):
        with pytest.raises(Refusal, match=r"meta tensors: odd\. "):
            read_state_dicts(save_file("a.pt", encode_torch({"plain": dense, "odd": unsupported})))
    supported = {str(kind): dense.to(kind) for kind in (torch.bfloat16, torch.int64, torch.bool)}
    assert len(read_state_dicts(save_file("a.pt", encode_torch(supported)))[""]) == 3


def test_external_weights_are_size_limited(save_file, monkeypatch):
    def build_external_graph(copies, length):
        tensor = onnx.TensorProto(name="NAME", data_location=onnx.TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value="a.data")
        tensor.external_data.add(key="length", value=length)
        return build_graph([], [tensor] * copies)

    monkeypatch.setattr(onnx_files, "SIZE_LIMIT", 250)
    data = [save_file("a.data", bytes(100))]
    assert (
        len(
            onnx_files.read_graph(
                save_file("a.onnx", build_external_graph(2, "100")), data
            ).graph.initializer
        )
        == 2
    )
    for content, cause in [
        (build_external_graph(3, "100"), "too large together"),
        (build_external_graph(1, "many"), "damaged"),
        (build_external_graph(1, "101").replace(b"NAME", b"\xff" * 4), "ends before"),
    ]:
        with pytest.raises(Refusal, match=cause):
            onnx_files.read_graph(save_file("a.onnx", content), data)
