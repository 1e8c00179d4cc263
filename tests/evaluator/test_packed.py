"""The storage of benchmarks that keep each frame once, and the files that are made from it."""

import io
import shutil
from dataclasses import replace

import numpy as np
import pytest

import motionboard
from motionboard.evaluator.benchmark import open_benchmark
from motionboard.evaluator.downloads import expand_split_file
from motionboard.evaluator.errors import DamagedBenchmark, Refusal
from motionboard.evaluator.formats.inputs import read_inputs
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.importing.clips import Clip, import_clips
from motionboard.evaluator.leaks.causal_order import build_causal_batches
from motionboard.evaluator.multi_person.protocols import SOMOF
from motionboard.evaluator.single_person.protocols import AMASS, H36M_256
from tests.support.packed_benchmarks import (
    generate_motion,
    list_action_clips,
    predict_damped_motion,
)
from tests.support.predictions import score_predictions


def cut_windows(split):
    clips = [clip for clip in list_action_clips() if clip.split == split]
    return np.stack([clip.motion[start : start + 75] for clip in clips for start in clip.starts])


def download(benchmark, split, futures=False):
    path = benchmark.get_download_path(split, futures=futures)
    return b"".join(expand_split_file(benchmark, path))


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:],
        np.s_[3],
        np.s_[3, None],
        np.s_[2:9, -1],
        np.s_[[5, 0, 5]],
        np.s_[[5, 0], :, 2],
        np.s_[..., [0, -1], :, :],
        np.s_[[5, 0], [1, 2]],
    ],
)
def test_lazy_windows_are_indexed_like_an_array(single_person_benchmark, key):
    windows = single_person_benchmark.scenes["all"].windows
    assert np.array_equal(windows[key], cut_windows("test")[key])


def test_frames_are_stored_once_and_inputs_hold_no_later_frame(single_person_benchmark):
    scene = single_person_benchmark.scenes["all"]
    assert scene.ids[:5] == [f"S5/walking_1:{start}" for start in (100, 3, 4, 60, "3#2")]
    # Each take's windows cover the frames 3 to 174.
    assert len(np.load(scene.file)) == 16 * 172
    with np.load(single_person_benchmark.get_download_path()) as stored:
        assert len(stored["all.frames"]) == 16 * (172 - 25)


@pytest.mark.parametrize(("split", "futures"), [("test", False), ("test", True), ("train", True)])
def test_download_has_every_window(single_person_benchmark, split, futures):
    arrays = dict(np.load(io.BytesIO(download(single_person_benchmark, split, futures))))
    expected = cut_windows(split)
    assert list(arrays) == ["all", *["all.future"] * futures, "all.ids"]
    assert np.array_equal(arrays["all"], expected[:, :50])
    assert not futures or np.array_equal(arrays["all.future"], expected[:, 50:])
    assert arrays["all.ids"].dtype.kind == "U"


def test_damaged_file_is_not_expanded(single_person_benchmark, tmp_path):
    shutil.copytree(single_person_benchmark.directory, tmp_path / "benchmarks" / "copy")
    benchmark = open_benchmark(tmp_path, "copy")
    with benchmark.get_download_path("train").open("r+b") as stream:
        stream.seek(1000)
        stream.write(b"damage")
    with pytest.raises(DamagedBenchmark, match="CRC-32"):
        download(benchmark, "train")


def test_inputs_name_their_protocol_among_those_of_one_shape(tmp_path):
    clips = [replace(clip, group=None) for clip in list_action_clips()[:3]]
    benchmark = import_clips(AMASS, clips, tmp_path, "pooled", sealed=False)
    (path := tmp_path / "inputs.npz").write_bytes(download(benchmark, "test"))
    assert read_inputs(NamedFile(path.name, path)).protocol is AMASS
    result = score_predictions(benchmark, {"all": predict_damped_motion(benchmark.scenes["all"])})
    assert list(result.values) == ["all"]
    assert result.value() == pytest.approx(result.window_errors["all.mpjpe"].mean())


def test_library_reads_packed_splits(single_person_benchmark, shared_home):
    dataset = motionboard.load_dataset("actions", home=shared_home)
    assert np.array_equal(np.concatenate(dataset[7]), cut_windows("train")[7])
    [recording] = motionboard.load_dataset("actions", recordings=True, home=shared_home)
    assert np.array_equal(recording, list_action_clips()[-3].motion)

    def repeat_last_pose(observed):
        return observed[:, -1:].repeat(25, axis=1)

    result = motionboard.evaluate("actions", repeat_last_pose, home=shared_home)
    assert list(result.values) == ["eating", "posing", "all"]
    predicted = motionboard.predict("actions", repeat_last_pose, "validation", home=shared_home)
    assert np.array_equal(predicted["all"], repeat_last_pose(cut_windows("validation")[:, :50]))
    scored = motionboard.score("actions", predicted, "validation", home=shared_home)
    assert scored.values == result.values


def test_sealed_windows_are_separated_and_private_ones_scored_apart(tmp_path):
    benchmark = import_clips(H36M_256, list_action_clips(), tmp_path, "cup", private=["*_2"])
    scene = benchmark.scenes["all"]
    assert benchmark.sealed
    assert scene.starts == [3] * 16
    assert scene.ids == sorted(scene.ids)
    assert b"walking" not in benchmark.get_download_path().read_bytes()
    result = score_predictions(benchmark, {"all": predict_damped_motion(scene)})
    errors = result.private.window_errors["all.mpjpe"]
    assert np.isfinite(errors[:, 0]).tolist() == [name.endswith("2") for name in scene.recordings]
    row = scene.recordings.index("S5/eating_2")
    assert result.private.value(scene="eating") == pytest.approx(errors[row].mean())


def test_sealed_window_is_centred_on_its_observed_frames(tmp_path):
    clip = Clip("pair", "test", generate_motion(SOMOF, 0, 120) + 5, range(0, 120, 30), "3dpw")
    scene = import_clips(SOMOF, [clip], tmp_path, "cup").scenes["3dpw"]
    assert sorted(scene.starts) == [0, 60]
    assert np.abs(scene.observed[..., :2].mean(axis=(1, 2, 3))).max() < 1e-5


def test_causal_batches_advance_all_recordings_together(single_person_benchmark):
    scene = single_person_benchmark.scenes["all"]
    batches, last_starts = build_causal_batches([scene]), {}
    for batch in batches:
        starts = {(scene.recordings[index], scene.starts[index]) for _, index in batch}
        assert len(dict(starts)) == len(starts)
        assert all(start > last_starts.get(recording, -1) for recording, start in starts)
        last_starts |= starts
    assert (len(batches), sum(map(len, batches))) == (12, len(scene))


def test_an_array_for_an_unknown_action_is_refused_with_the_known_actions(single_person_benchmark):
    groups = single_person_benchmark.disjoint_groups
    arrays = {name: np.zeros((len(group.windows), 25, 22, 3)) for name, group in groups.items()}
    arrays["juggling"] = np.zeros((8, 25, 22, 3))
    with pytest.raises(Refusal, match=r"juggling.* is not named for exactly one scene.*walking"):
        score_predictions(single_person_benchmark, arrays)
