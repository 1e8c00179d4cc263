"""Importing VideoPose3D's archives, and reading predictions as published scripts save them."""

import io
import pickle
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from motionboard import Refusal
from motionboard.evaluator.formats import archives
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.leaks.screen import LeakRefusal
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.scoring import check_partial_archives
from motionboard.evaluator.stochastic.neighbours import load_references
from motionboard.evaluator.stochastic.training_recordings import load_training_recordings
from motionboard.evaluator.synthetic.archive import write_archive
from tests.support.predictions import (
    assert_same_scores,
    encode_npy,
    encode_npz,
    generate_noise,
    get_refusal_message,
    predict_diverse_samples,
    score_predictions,
    shuffle_rows,
)


@pytest.fixture(scope="module")
def scene(stochastic_benchmark):
    return stochastic_benchmark.scenes["all"]


@pytest.fixture(scope="module")
def clean(scene):
    return predict_diverse_samples(scene)


@pytest.fixture(scope="module")
def small_benchmark(tmp_path_factory):
    """Return a benchmark with three test windows per recording, for tests that score many files."""
    home = tmp_path_factory.mktemp("small")
    write_archive(home / "archive.npz", "humaneva", test_frames=110)
    return PRESETS["humaneva"].import_dataset(home / "archive.npz", home, "small", sealed=False)


@pytest.fixture(scope="module")
def samples(small_benchmark):
    return predict_diverse_samples(small_benchmark.scenes["all"])


@pytest.fixture(scope="module")
def expected(small_benchmark, samples):
    return score_predictions(small_benchmark, {"all": samples})


def read_subjects(archive):
    return np.load(archive, allow_pickle=True)["positions_3d"].item()


def import_subjects(tmp_path, subjects, dataset="humaneva", **options):
    np.savez_compressed(tmp_path / "archive.npz", positions_3d=subjects)
    return PRESETS[dataset].import_dataset(tmp_path / "archive.npz", tmp_path, "new", **options)


def test_windows_follow_the_protocol_in_a_stable_order(
    humaneva_archive, stochastic_benchmark, scene, tmp_path
):
    subjects = read_subjects(humaneva_archive)
    recording = subjects["Validate/S2"]["Playing 1"]
    index = scene.ids.index("Validate/S2/Playing 1:120")
    assert scene.windows[index] == pytest.approx(
        (recording[:, 1:] - recording[:, :1])[120:195], abs=1e-6
    )
    assert scene.ids[index + 1] == "Validate/S2/Walking 1:0"
    assert list(stochastic_benchmark.disjoint_groups) == ["Exercising", "Playing", "Walking"]
    with np.load(stochastic_benchmark.get_download_path("validation")) as validation:
        held_out = {name.rpartition(":")[0] for name in validation["all.ids"]}
    assert (
        len(
            held_out
            | {recording.name for recording in load_training_recordings(stochastic_benchmark)}
        )
        == 9
        == len(held_out) + 8
    )

    reordered = {
        subject: {title: np.asfortranarray(a, ">f8") for title, a in reversed(recordings.items())}
        for subject, recordings in reversed(subjects.items())
    }
    reordered["Validate/S3"] |= {"Walking 1 chunk4": recording, "Jog 1": recording[:75]}
    assert (
        import_subjects(tmp_path, reordered, sealed=False).data_hash
        == stochastic_benchmark.data_hash
    )


def test_real_archives_give_the_window_counts_of_published_loaders(
    real_data_directory, real_stochastic_benchmark, tmp_path
):
    h36m = PRESETS["h36m"].import_dataset(
        real_data_directory.with_name("cmu-solo"), tmp_path, "h36m", sealed=False
    )
    for benchmark, test, rest in (h36m, 775, 2572), (real_stochastic_benchmark, 500, 500):
        counts = benchmark.window_counts
        assert (counts["test"], counts["train"] + counts["validation"]) == (test, rest)
    assert h36m.scenes["all"].prediction_shape == (775, 50, 100, 16, 3)


def test_sealed_windows_do_not_overlap(humaneva_archive, tmp_path):
    subjects = read_subjects(humaneva_archive)
    longer = {
        s: {t: np.tile(a, (3, 1, 1)) for t, a in recordings.items()}
        for s, recordings in subjects.items()
    }
    scene = import_subjects(tmp_path, longer, sealed=True).scenes["all"]
    assert sorted(set(scene.starts)) == [0, 135, 270, 405]
    assert scene.ids == sorted(scene.ids)
    assert not any("Validate" in name for name in scene.ids)


def test_official_human36m_has_its_counts_and_the_published_speeds(monkeypatch, tmp_path):
    write_archive(tmp_path / "generated.npz", "h36m", test_frames=130)
    subjects = read_subjects(tmp_path / "generated.npz")
    with pytest.raises(Refusal, match=r"S9 gives 3 windows.*action Exercising.*3,041 from S9"):
        import_subjects(tmp_path, subjects, "h36m", origin="official")
    small = replace(PRESETS["h36m"], test_subjects={"S9": 1, "S11": 1})
    monkeypatch.setitem(PRESETS, "h36m", small)
    walks = {
        subject: {"Walking": recordings["Walking 1"]} for subject, recordings in subjects.items()
    }
    official = import_subjects(tmp_path, walks, "h36m", origin="official")
    scene = official.scenes["all"]
    assert official.label == "Official Human3.6M"
    assert load_references(scene.file).speeds["Walking"] == pytest.approx(0.0075376)
    static = np.repeat(scene.observed[:, -1:], 100, axis=1)
    assert score_predictions(official, {"all": static}).value("cmd") == pytest.approx(
        4950 * 0.0075376
    )


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_invalid_archive_is_refused_without_executing_it(humaneva_archive, tmp_path):
    subjects = read_subjects(humaneva_archive)
    recording = subjects["Validate/S1"]["Walking 1"]
    for content, cause in (
        (FileCreatingPickle(tmp_path / "ran"), "could run code"),
        (recording * 1000, "metres"),
        (recording[:, :14], r"\(frames, 15, 3\)"),
        (recording * np.nan, "NaN"),
        (recording.astype(object), "damaged"),
        (recording[:75], "no test window"),
    ):
        with pytest.raises(Refusal, match=cause):
            import_subjects(tmp_path, {"Validate/S1": {"Walking 1": content}})
    with pytest.raises(Refusal, match="name the other dataset"):
        import_subjects(tmp_path, subjects, "h36m")
    for content in b"", humaneva_archive.read_bytes()[:9000], pickle.dumps(subjects):
        (tmp_path / "bad.npz").write_bytes(content)
        with pytest.raises(Refusal, match="damaged"):
            PRESETS["humaneva"].import_dataset(tmp_path / "bad.npz", tmp_path, "new")
    assert not (tmp_path / "ran").exists()


def prepend_observed(scene, predicted, noise_m=0.0):
    prefix = np.repeat(scene.observed[:, None], predicted.shape[1], axis=1)
    return np.concatenate([prefix + generate_noise(prefix.shape, noise_m), predicted], axis=2)


def insert_pelvis(motion, offset=0):
    return np.insert(motion, 0, 0, axis=-2) + np.float32(offset)


def reverse_recordings(scene, array):
    recordings = [
        np.flatnonzero(np.equal(scene.recordings, name)) for name in scene.recording_names
    ]
    return array[np.concatenate(recordings[::-1])]


FILE_LAYOUTS = {
    "flattened": lambda s, p: {"pred": p.reshape(*p.shape[:3], -1)},
    "float64, big-endian": lambda s, p: {"all": p.astype(">f8")},
    "Fortran order": lambda s, p: {"all": np.asfortranarray(p)},
    "the pelvis at zero": lambda s, p: {"all": insert_pelvis(p)},
    "in world coordinates, flattened": lambda s, p: {
        "all": insert_pelvis(p, 2).reshape(*p.shape[:3], -1)
    },
    "only the pelvis in world coordinates": lambda s, p: {
        "all": np.insert(p, 0, [0.1, -0.1, 0.9], axis=-2),
        "all.observed": np.insert(s.observed, 0, [0.1, -0.1, 0.9], axis=-2),
    },
    "an axis for seeds": lambda s, p: {"all": p[:, None]},
    "observed frames in front": lambda s, p: {"all": prepend_observed(s, p)},
    "reconstructed in front": lambda s, p: {
        "all": shuffle_rows(prepend_observed(s, p, noise_m=0.01))
    },
    "the archive's order of recordings": lambda s, p: {
        "all": reverse_recordings(s, p),
        "loss": [0.1],
    },
    "shuffled with ids": lambda s, p: {
        "all": shuffle_rows(p),
        "all.ids": shuffle_rows(np.array(s.ids)),
    },
    "shuffled with inputs": lambda s, p: {
        "all": shuffle_rows(p),
        "all.observed": insert_pelvis(shuffle_rows(s.observed)),
    },
}


@pytest.mark.parametrize("layout", FILE_LAYOUTS)
def test_accepted_layout_scores_like_the_canonical_one(
    small_benchmark, samples, expected, tmp_path, layout
):
    scene = small_benchmark.scenes["all"]
    (file := tmp_path / "results.npz").write_bytes(encode_npz(FILE_LAYOUTS[layout](scene, samples)))
    actual = score_predictions(small_benchmark, file)
    assert_same_scores(actual.values, expected.values, rel=1e-5)
    np.testing.assert_allclose(actual.predictions[scene], expected.predictions[scene], atol=1e-6)


def test_large_archives_are_streamed(small_benchmark, samples, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_IN_MEMORY_ARRAY_BYTES", 1000)
    with zipfile.ZipFile(file := tmp_path / "results.zip", "w") as outer:
        outer.writestr("run/predictions.npz", encode_npz({"all": np.asfortranarray(samples)}))
    assert_same_scores(score_predictions(small_benchmark, file).values, expected.values)
    np.savez_compressed(compressed := io.BytesIO(), all=samples[:, :1])
    (file := tmp_path / "one.npz").write_bytes(compressed.getvalue())
    assert (
        score_predictions(small_benchmark, file).values
        == score_predictions(small_benchmark, {"all": samples[:, 0]}).values
    )

    damaged = bytearray(encode_npz({"all": samples}))
    damaged[len(damaged) // 2 // 4 * 4 + 1] ^= 1
    file.write_bytes(damaged)
    assert "damaged" in get_refusal_message(small_benchmark, file)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_partial_archive_is_validated_by_its_first_array(
    stochastic_benchmark, scene, clean, tmp_path, method
):
    def check_first_bytes(name, array):
        with zipfile.ZipFile(whole := io.BytesIO(), "w", method) as archive:
            archive.mkdir("out")
            archive.writestr(f"out/{name}", encode_npy(array))
        (file := tmp_path / "p.zip").write_bytes(whole.getvalue()[:4096])
        check_partial_archives(stochastic_benchmark, [NamedFile(file.name, file)])

    check_first_bytes("all.npy", clean[:, 0])
    check_first_bytes("all.observed.npy", scene.observed)
    check_first_bytes("loss.npy", np.ones(9))
    check_first_bytes("._all.npy", clean[:2])
    with pytest.raises(Refusal, match=r"p.zip/out/all.npy has shape \(2, 50,"):
        check_first_bytes("all.npy", clean[:2])


def test_one_sample_is_a_deterministic_method(small_benchmark, samples):
    one, copies = (
        score_predictions(small_benchmark, {"all": np.repeat(samples[:, :1], n, axis=1)})
        for n in (1, 50)
    )
    assert_same_scores(one.values, copies.values, rel=1e-5)
    assert (one.value("apd"), "deterministic" in one.notes[0]) == (0, True)


def replace_values(array, index, value):
    array = array.copy()
    array[index] = value
    return array


INVALID_FILES = {
    "by chance alone": lambda s, p: {"all": p[:, :10]},
    "predict exactly 60": lambda s, p: {"all": p[:, :, :30]},
    "keeps its last batch": lambda s, p: {"all": p[:-1]},
    "share an axis": lambda s, p: {"all": p.reshape(-1, 60, 42)},
    "Keep the 14 joints": lambda s, p: {"all": p[..., :13, :]},
    "shape of the inputs": lambda s, p: {"all": s.observed},
    "dtype int": lambda s, p: {"all": p.astype(int)},
    "Both pred and gt": lambda s, p: {"pred": p, "gt": s.future},
    "NaN at window 70, sample 3, frame 9": lambda s, p: {
        "all": replace_values(p, (70, 3, 9), np.nan)
    },
    "infinity at window 70, sample 0, frame 2": lambda s, p: {
        "all": replace_values(prepend_observed(s, p), (70, 0, 2), np.inf)
    },
    "in millimetres": lambda s, p: {"all": p * 1000},
    "swapped or mirrored": lambda s, p: {"all": p[..., [0, 2, 1]]},
    "cannot be resolved": lambda s, p: {"all": replace_values(shuffle_rows(p), slice(9), p[:9])},
    "not this benchmark's": lambda s, p: {"all": p, "all.observed": s.observed * 1.1},
    "contain the ground truth itself": lambda s, p: {
        "all": replace_values(p, np.s_[:, 31], s.future + generate_noise(s.future.shape, 0.003))
    },
    "ground truth itself, in some": lambda s, p: {
        "all": replace_values(p, np.s_[:, 5, :15], s.future[:, :15])
    },
    "no true frame is fed back": lambda s, p: {
        "all": replace_values(p, np.s_[:, 0, -1], s.future[:, -1])
    },
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_is_refused_with_its_cause(stochastic_benchmark, scene, clean, cause):
    assert cause in get_refusal_message(stochastic_benchmark, INVALID_FILES[cause](scene, clean))


@pytest.mark.parametrize(("lag", "frames"), [(-5, 60), (-1, 60), (2, 60), (-2, 15), (3, 15)])
def test_time_shifted_copy_is_refused(stochastic_benchmark, scene, clean, lag, frames):
    copy = scene.windows[:, np.minimum(15 + lag + np.arange(frames), 15 + frames - 1)]
    predicted = replace_values(
        clean, np.s_[:, 7, :frames], copy + generate_noise(copy.shape, 0.001)
    )
    if frames == scene.protocol.observed:
        # The copy comes from the next input, which the last window of a recording does not have.
        is_last = np.not_equal(scene.recordings, [*scene.recordings[1:], ""])
        predicted[is_last] = clean[is_last]
    with pytest.raises(LeakRefusal):
        score_predictions(stochastic_benchmark, {"all": predicted})


@pytest.mark.parametrize("name", ["stochastic_benchmark", "real_stochastic_benchmark"])
def test_honest_prediction_is_scored_in_its_own_order(request, name):
    benchmark = request.getfixturevalue(name)
    scene = benchmark.scenes["all"]
    shape, last = scene.future.shape, scene.observed[:, -1:]
    trained = np.concatenate([recording.poses for recording in load_training_recordings(benchmark)])
    nearest = np.square(last - trained[:-61]).sum(axis=(2, 3)).argmin(axis=1)
    for predicted in (
        np.zeros(shape),
        generate_noise(shape, 0.3),
        generate_noise(shape, 1e30),
        np.broadcast_to(last.mean(axis=0), shape) + generate_noise(shape, 0.001),
        last + generate_noise(shape, 0.05),
        trained[nearest[:, None] + np.arange(1, 61)],
    ):
        assert not any(
            "another order" in note
            for note in score_predictions(benchmark, {"all": predicted}).notes
        )


def test_noisy_prediction_in_loader_order_is_reordered(real_stochastic_benchmark):
    scene = real_stochastic_benchmark.scenes["all"]
    noisy = np.repeat(
        scene.observed[:, -1:] + generate_noise((len(scene), 1, 14, 3), 0.1), 60, axis=1
    )
    expected, actual = (
        score_predictions(real_stochastic_benchmark, {"all": p})
        for p in (noisy, reverse_recordings(scene, noisy))
    )
    assert actual.value("ade") == pytest.approx(expected.value("ade"), rel=0.01)
    assert "not residuals or standardised values" in actual.notes[-1]
