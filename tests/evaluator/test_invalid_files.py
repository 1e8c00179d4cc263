"""Bad files are refused with their cause, and never with a traceback."""

import gzip
import io
import os
import pickle
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib import format as npy

from motionboard import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.scoring import check_headers
from tests.support.predictions import (
    encode_npy,
    encode_npz,
    get_refusal_message,
    predict_damped,
    score_predictions,
)


@pytest.fixture(scope="module")
def park(synthetic_benchmark):
    return predict_damped(synthetic_benchmark.scenes["park"])


def encode_header(shape):
    npy.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue() + bytes(100)


def encode_zip(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


FILES_BY_ERROR = {
    "park.npy is empty": lambda p: b"",
    "truncated or damaged header": lambda p: encode_npy(p)[:40],
    "park.npy is truncated, or its header declares too large a shape": lambda p: encode_npy(p)[:-4],
    "4,000,000,000,000 bytes": lambda p: encode_header((10**6, 10**6)),
    "damaged header": lambda p: encode_header((-5, -5)),
    "has data after its array": lambda p: encode_npy(p) * 2,
    "park.npy is truncated or damaged": lambda p: encode_npz({"park": p})[:-30],
    "x.npy is truncated, or its header": lambda p: encode_zip({"x.npy": encode_header(p.shape)}),
    "unpacks to 200.0 MB": lambda p: encode_zip({"park.npy": bytes(200 * 10**6)}),
    "has too many members": lambda p: encode_zip({f"{n:060000}": b"" for n in range(80)}),
    "unsupported compression method 98": lambda p: encode_zip({"park.npy": b"x"}).replace(
        b"\x14\0\0\0\x08\0", b"\x14\0\0\0\x62\0"
    ),
    "is encrypted": lambda p: encode_zip({"park.npy": b"x"}).replace(
        b"\x14\0\0\0\x08\0", b"\x14\0\1\0\x08\0"
    ),
    "at most 2 levels": lambda p: encode_zip(
        {"a.zip": encode_zip({"b.npz": encode_npz({"park": p})})}
    ),
    "holds no .npy file": lambda p: encode_zip({"park.csv": "1,2"}),
    "asks for posix.getcwd": lambda p: pickle.dumps({"park": os.getcwd}),
    "no predictions here. ": lambda p: encode_zip({"archive/data.pkl": pickle.dumps({})}),
    "a complete pickle": lambda p: pickle.dumps({"park": p})[:-9],
    "a complete archive": lambda p: gzip.compress(encode_npy(p), 1)[:-9],
    "for this benchmark": lambda p: gzip.compress(encode_header((10**9,)) + bytes(10**7), 1) * 20,
    "not a NumPy file": lambda p: b"<!doctype html>",
    "dtype int64": lambda p: encode_npy(p.astype(np.int64)),
    "dtype complex64": lambda p: encode_npy(p.astype(np.complex64)),
    "number of windows is wrong": lambda p: encode_npy(p[:-1]),
    "has shape (0, 3, 50, 18, 3)": lambda p: encode_npy(p[:0]),
    "Expected (25, 3, 25 or 50, 18, 3)": lambda p: encode_npy(p.ravel()),
    "has 27 frames": lambda p: encode_npy(p[:, :, :27]),
    "has 2 persons": lambda p: encode_npy(p[:, :2]),
    "20 raw joints": lambda p: encode_npy(p[:, :, :, [*range(18), 0, 0]]),
    "fits complex_crowd": lambda p: encode_npy(np.concatenate([p, p], axis=1)),
    "Both": lambda p: encode_npz({"park": p, "S0": p}),
    "several scenes": lambda p: encode_npz({"park_street": p}),
    "holds true futures": lambda p: encode_npz({"park": p, "park.future": p}),
    "no predictions here": lambda p: encode_npz({"park.observed": p[:, :, :25]}),
}


@pytest.mark.parametrize("cause", FILES_BY_ERROR)
def test_invalid_header_is_refused_without_reading_the_data(
    synthetic_benchmark, park, tmp_path, cause
):
    file = tmp_path / "park.npy"
    file.write_bytes(FILES_BY_ERROR[cause](park))
    tracemalloc.start()
    with pytest.raises(Refusal) as raised:
        check_headers(synthetic_benchmark, [NamedFile(file.name, file)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause in str(raised.value)
    assert peak < 10**7
    assert get_refusal_message(synthetic_benchmark, file) == str(raised.value)


def test_input_that_does_not_map_names_to_arrays_is_refused(synthetic_benchmark, park):
    assert "mapping from scene names" in get_refusal_message(synthetic_benchmark, park)
    assert "named for no scene" in get_refusal_message(synthetic_benchmark, {0: park})
    assert "numpy.concatenate" in get_refusal_message(
        synthetic_benchmark, {"park": [park[:20], park[20:]]}
    )


def test_a_misspelt_scene_is_not_dropped(synthetic_benchmark, park):
    assert "stret has shape" in get_refusal_message(
        synthetic_benchmark, {"park": park, "stret": park}
    )


@pytest.mark.parametrize(
    ("value", "kind"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e300, "infinity")]
)
def test_a_value_that_is_not_finite_is_located(synthetic_benchmark, park, value, kind):
    broken = park.astype(np.float64)
    broken[7, 2, 41, 5, 1] = broken[9, 0, 0, 0, 0] = value
    message = get_refusal_message(synthetic_benchmark, {"park": broken.reshape(-1, 50, 54)})
    assert f"{kind} at park window 7, person 2, frame 41, joint 5, y" in message
    assert "2, in windows 7, 9" in message


def test_a_flipped_bit_in_an_archive_is_not_scored(synthetic_benchmark, park, tmp_path):
    content = bytearray(encode_npz({"park": park}))
    content[len(content) // 2] ^= 1
    (tmp_path / "p.npz").write_bytes(content)
    assert "damaged" in get_refusal_message(synthetic_benchmark, tmp_path / "p.npz")


@pytest.fixture(scope="module")
def tiny_sealed_benchmark(tiny_directory, tmp_path_factory):
    return import_mi_motion(tiny_directory, tmp_path_factory.mktemp("home"), "tiny", sealed=True)


@settings(max_examples=400)
@given(
    container=st.sampled_from(["npy", "npz", "deflated"]),
    edits=st.lists(st.tuples(st.integers(-130, 200), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_corrupted_file_is_refused_or_has_finite_scores(
    tiny_sealed_benchmark, tmp_path_factory, container, edits
):
    array = encode_npy(predict_damped(tiny_sealed_benchmark.scenes["park"])[:, :, :25])
    compression = zipfile.ZIP_STORED if container == "npz" else zipfile.ZIP_DEFLATED
    content = bytearray(
        array if container == "npy" else encode_zip({"park.npy": array}, compression)
    )
    for position, byte in edits:
        content[position] = byte
    file = tmp_path_factory.getbasetemp() / "park.npy"
    file.write_bytes(content)
    with suppress(Refusal):
        assert np.isfinite(
            [item["value"] for item in score_predictions(tiny_sealed_benchmark, file).scores]
        ).all()
