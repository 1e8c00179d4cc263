"""`import custom`: scores against a calculation from the raw motion, file formats and errors."""

import numpy as np
import pytest

from benchmarks import reference_stochastic
from motionboard.evaluator.baselines import extrapolate_motion, predict_parameter_free
from motionboard.evaluator.custom.importer import import_custom
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.multi_person import SKELETON
from motionboard.evaluator.registry import find_compatible_protocol
from motionboard.evaluator.synthetic import generate_recording
from motionboard.models.run_config import parse_run_config
from tests.support.custom_datasets import (
    MULTI_PERSON_TOML,
    SCENES,
    STOCHASTIC_TOML,
    build_duet_recording,
    convert_to_mm_y_up,
    edit_toml,
    write_dataset,
)
from tests.support.joint_angles import make_joint_angles
from tests.support.predictions import (
    get_refusal_message,
    predict_diverse_samples,
    predict_each_scene,
    score_predictions,
    shuffle_rows,
)

RECORDING_NUMBERS = {False: range(3, 8), True: range(8, 10)}
ROTATION = np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]])


def mirror_motion(motion):
    """Mirror `motion` and swap left and right, as training augmentation does."""
    return motion[:, :, [0, 4, 5, 6, 1, 2, 3, 7, 8, 12, 13, 14, 9, 10, 11]] * (-1, 1, 1)


def import_directory(directory, name="own", **options):
    return import_custom(directory, directory / "home", name, **options)


@pytest.fixture(scope="module")
def duets(tmp_path_factory):
    return import_directory(write_dataset(tmp_path_factory.mktemp("duets")))


@pytest.fixture(scope="module")
def solos(tmp_path_factory):
    return import_directory(write_dataset(tmp_path_factory.mktemp("solos"), STOCHASTIC_TOML))


def predict_damped(scene):
    return extrapolate_motion(scene.observed, root_damping=0.9, limb_damping=0.7, frames=45, root=0)


def test_multi_person_scores_match_the_raw_motion(duets):
    result = score_predictions(duets, duets.sample_path)
    for partition in result, result.private:
        for ms in 200, 600, 1000, 2000, 3000:
            frames, by_scene = ms * 15 // 1000, []
            for scene in SCENES:
                motion = np.concatenate(
                    [
                        build_duet_recording(scene, n)
                        for n in RECORDING_NUMBERS[partition is not result]
                    ]
                )
                last, before = motion[:, [14, 119]], motion[:, [13, 118]]
                offsets = last + frames * (last - before) - motion[:, [14 + frames, 119 + frames]]
                parts = offsets, offsets - offsets[:, :, :1], offsets[:, :, 0], offsets[:, :, 8]
                by_scene.append([1000 * np.linalg.norm(part, axis=-1).mean() for part in parts])
            expected = zip((*SCENES, "all"), [*by_scene, np.mean(by_scene, 0)], strict=True)
            for scene, values in expected:
                actual = [
                    partition.value(m, ms, scene) for m in ("gjpe", "ajpe", "rfde", "rfde_head")
                ]
                assert actual == pytest.approx(values, rel=1e-4)


def test_spectrum_covers_frames_from_1_to_2_seconds(duets):
    predicted = predict_each_scene(duets, predict_damped)
    second = predicted["hall"][duets.groups["hall"].windows, :, 15:30].astype(float)
    second += np.random.default_rng(0).normal(0, 0.003, second.shape)
    predicted["hall"][duets.groups["hall"].windows, :, 15:30] = second
    power = (np.abs(np.fft.fft(second.reshape(-1, 15, 45), axis=1)) ** 2).sum(axis=0) + 1e-8
    share = power / power.sum(axis=0)
    entropy = -(share * np.log(share)).sum(axis=0).mean()
    actual = score_predictions(duets, predicted).value("ps_entropy", 2000, "hall")
    assert actual == pytest.approx(entropy, rel=1e-3)


def test_stochastic_scores_match_the_raw_motion(solos):
    scene, public = solos.scenes["all"], solos.groups["all"].windows
    motions = (build_duet_recording(name[:4], int(name[-1]))[0] for name in scene.recordings)
    raw = np.stack([m[start : start + 35] for m, start in zip(motions, scene.starts, strict=True)])
    observed, future = np.split(np.delete(raw - raw[:, :, 7:8], 7, axis=2), [15], axis=1)
    assert sorted(set(scene.starts)) == [0, 55, 110]
    np.testing.assert_allclose(scene.observed, observed, atol=1e-6)

    last, predicted = observed[:, -1].reshape(len(raw), -1), predict_diverse_samples(scene)
    neighbours = {i: public[np.linalg.norm(last[public] - last[i], axis=1) < 0.5] for i in public}
    item = [
        reference_stochastic.score_window(predicted[i], future[i], future[neighbours[i]])
        for i in public
    ]
    expected = {metric: np.mean([actual[metric] for actual in item]) for metric in item[0]}
    for variant in predicted, np.insert(predicted, 7, 0, axis=3):
        result = score_predictions(solos, {"all": variant})
        assert {m: result.value(m) for m in expected} == pytest.approx(expected, rel=1e-4)
    assert set(solos.disjoint_groups) == set(SCENES)


def test_custom_import_is_sealed_by_default(duets, tmp_path):
    scene = duets.scenes["hall"]
    assert duets.label == "Host's own data, sealed"
    assert scene.recordings != sorted(scene.recordings)
    assert not any("take" in name for name in np.load(duets.get_download_path())["hall.ids"])
    np.testing.assert_allclose(scene.observed[..., :2].mean(axis=(1, 2, 3)), 0, atol=1e-5)

    unsealed = import_directory(
        write_dataset(
            tmp_path, edit_toml(MULTI_PERSON_TOML, private=None, test='["*/take_[3-9]"]')
        ),
        sealed=False,
    )
    assert (unsealed.sealed, unsealed.scenes["hall"].starts[:3]) == (False, [0, 15, 30])
    partitioned = import_directory(
        write_dataset(tmp_path), "divided", sealed=False, private=["*/take_7"]
    )
    assert (partitioned.sealed, sorted(set(partitioned.scenes["hall"].starts))) == (True, [0, 105])
    assert sorted(partitioned.private.groups["yard"].recording_sizes) == [
        f"yard/take_{number}" for number in (7, 8, 9)
    ]


def test_predictions_are_read_and_screened_as_on_any_benchmark(duets, solos):
    expected = score_predictions(duets, predict_each_scene(duets, predict_damped)).value(
        "gjpe", 3000
    )
    whole = predict_each_scene(
        duets, lambda s: shuffle_rows(np.concatenate([s.observed, predict_damped(s)], axis=2))
    )
    assert score_predictions(duets, whole).value("gjpe", 3000) == pytest.approx(expected)
    assert "(14, 2, 45, 15, 3)" in get_refusal_message(
        duets, {"hall": np.zeros((14, 2, 50, 18, 3))}
    )
    assert "millimetres" in get_refusal_message(
        duets, predict_each_scene(duets, lambda s: 1000 * predict_damped(s))
    )
    for benchmark in duets, solos:
        assert "ground truth" in get_refusal_message(
            benchmark, predict_each_scene(benchmark, lambda s: s.future)
        )


RECORDING_FORMATS = {
    "float32 metres, z up": ({"units": '"m"', "up": '"z"'}, lambda m: m.astype("f4")),
    "big-endian centimetres": ({"units": '"CM"', "up": '"Z"'}, lambda m: (100 * m).astype(">f8")),
    "y down": ({"up": '"-y"'}, lambda m: 1000 * m[..., [0, 2, 1]] * (1, -1, 1)),
    "frames first, flat": ({}, lambda m: convert_to_mm_y_up(m).swapaxes(0, 1).reshape(-1, 2, 45)),
    "whole tenths of a millimetre": (
        {"units": 0.0001},
        lambda m: np.asfortranarray(np.rint(10 * convert_to_mm_y_up(m)), "i4"),
    ),
    "twice the rate, one more joint": (
        {"up": f'"y"\nframe_rate = 30\nkeep_joints = {list(range(1, 16))}'},
        lambda m: np.insert(convert_to_mm_y_up(m), 0, np.nan, axis=2).repeat(2, axis=1),
    ),
}


def sort_windows(scene):
    return scene.windows[np.lexsort((scene.starts, scene.recordings))]


@pytest.mark.parametrize("variant", RECORDING_FORMATS)
def test_every_recording_format_gives_the_same_windows(duets, tmp_path, variant):
    keys, transform = RECORDING_FORMATS[variant]
    other = import_directory(
        write_dataset(tmp_path, edit_toml(MULTI_PERSON_TOML, **keys), transform)
    )
    for name, scene in duets.scenes.items():
        np.testing.assert_allclose(sort_windows(other.scenes[name]), sort_windows(scene), atol=1e-4)


def test_extra_files_and_path_styles_do_not_change_the_data_hash(duets, tmp_path):
    toml = edit_toml(MULTI_PERSON_TOML, hall=r"['.\hall\']", train='["*/take_1.npy", "*/take_2"]')
    write_dataset(tmp_path).joinpath("duets.toml").write_text(toml, "utf-8-sig", newline="\r\n")
    file = tmp_path / "hall" / "take_3.npy"
    np.savez_compressed(file.with_suffix(""), poses=np.load(file), fps=15, names=["a", "b"])
    file.unlink()
    (tmp_path / "yard" / "take_1.npy").rename(tmp_path / "yard" / "take_1.NPY")
    for extra_file in (
        ".DS_Store",
        "hall/._take_1.npy",
        "._duets.toml",
        "__MACOSX/a.npy",
        "notes.txt",
    ):
        (tmp_path / extra_file).parent.mkdir(exist_ok=True)
        (tmp_path / extra_file).write_bytes(b"\0\5\26\7")
    assert import_directory(tmp_path).data_hash == duets.data_hash
    assert import_directory(tmp_path, "again").data_hash == duets.data_hash


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("mistakes"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"protocol": '"multi"'}, "protocol is 'multi'"),
        ({"protocol": '"stochastic"'}, "windows.horizons_ms does not apply"),
        ({"protocol": '"stochastic"', "horizons_ms": None}, "which is for one person"),
        ({"frame_rate": None}, "frame_rate is missing"),
        ({"frame_rate": "nan"}, "frame_rate is nan"),
        ({"frame_rate": "15\nfps = 15"}, "fps is not a valid key. Did you mean frame_rate?"),
        ({"frame_rate": "15 fps"}, "not valid TOML: .*line 2.*frame_rate = 15 fps"),
        ({"frame_rate": '"15"'}, "frame_rate is '15', in quotes"),
        ({"frame_rate": '15\nsealed = "no"'}, "sealed is 'no'"),
        ({"units": '"cm"'}, 'recordings.units makes .* They seem to be in "mm"'),
        ({"up": '"z"'}, "recordings.up is 'z', but the head lies towards 'y'"),
        ({"up": '"y"\nframe_rate = 1'}, "recordings.frame_rate is 1. Expected a number from 1.5"),
        ({"up": '"y"\nfolder = "gone"'}, "recordings.folder is 'gone'"),
        ({"up": '"y"\nobserved = 3'}, r"observed belongs under \[windows\]"),
        ({"up": f'"y"\nkeep_joints = {list(range(1, 16))}'}, "recordings.keep_joints goes beyond"),
        ({"parents": [-1, 0]}, "skeleton.parents has 2 items"),
        ({"parents": [-1, 2, 1] + [0] * 12}, "skeleton.parents has a loop: left_hip, left_knee"),
        ({"root": '"pelvic"'}, "skeleton.root names 'pelvic'.* Did you mean pelvis?"),
        ({"root": 15}, "skeleton.root is 15"),
        ({"observed": 1.5}, "windows.observed is 1.5"),
        ({"future": 200}, "split.test gives the scene hall no window"),
        ({"future": "45\ntest_stride = 15"}, "windows.test_stride is 15. Expected at least 105"),
        ({"horizons_ms": [100]}, "windows.horizons_ms has 100, .* Take 67 or 133"),
        ({"horizons_ms": [0.2, 1]}, "windows.horizons_ms is .* from 67 to 3000 ms"),
        ({"yard": None}, "scenes does not assign yard/take_1"),
        ({"yard": '"yard"\nall = "hall"'}, "scenes.all has a name with another meaning"),
        ({"test": '["*/take_[2-7]"]'}, "split.train and split.test share hall/take_2"),
        ({"private": '["*/take_[289]"]'}, "split.train and split.private share hall/take_2"),
        ({"test": '["*/tkae_3"]'}, "split.test has .* which names no recording"),
        ({"private": '["*/take_[3-9]"]'}, "split.private .* no public"),
    ],
)
def test_config_error_names_its_key(directory, keys, message):
    (directory / "duets.toml").write_text(edit_toml(MULTI_PERSON_TOML, **keys))
    with pytest.raises(MotionboardError, match=f"^duets.toml: .*{message}"):
        import_directory(directory)
    assert not (directory / "home").exists()


def insert_infinity(motion):
    motion[1, 40, 3] = np.inf
    return motion


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (insert_infinity, "has NaN.* person 1, frame 40"),
        (lambda m: m[:, :, :14], "has 14 joints"),
        (lambda m: m[:1], "has 1 persons"),
        (lambda m: m[..., :2], "shape"),
        (lambda m: m.astype(object), "object|pickle"),
        (lambda m: 1000 * make_joint_angles(m.shape), "do not keep their length"),
        (lambda m: m / 1000, 'seem to be in "m"'),
        (
            lambda m: convert_to_mm_y_up(build_duet_recording("hall", 8))[::-1, 20:],
            "shares .* hall/take_8",
        ),
        (
            lambda m: convert_to_mm_y_up(mirror_motion(build_duet_recording("hall", 8))),
            "shares .* hall/take_8",
        ),
        (
            lambda m: convert_to_mm_y_up(build_duet_recording("hall", 8) @ ROTATION).astype("f4"),
            "shares .* hall/take_8",
        ),
        (lambda m: m[..., [0, 2, 1]] * (1, -1, 1), "recordings.up"),
    ],
)
def test_invalid_recording_is_named_in_the_error(tmp_path, corrupt, message):
    file = write_dataset(tmp_path) / "yard" / "take_2.npy"
    np.save(file, corrupt(np.load(file)))
    with pytest.raises(MotionboardError, match=message) as raised:
        import_directory(tmp_path)
    assert "yard/take_2" in str(raised.value)


def test_left_handed_axes_are_noted_and_change_no_score(duets, tmp_path):
    notes = []
    write_dataset(tmp_path, transform=lambda motion: convert_to_mm_y_up(mirror_motion(motion)))
    import_directory(tmp_path, "proper", note=notes.append)
    assert notes == []
    write_dataset(tmp_path, transform=lambda motion: convert_to_mm_y_up(motion * (-1, 1, 1)))
    left_handed = import_directory(tmp_path, note=notes.append)
    assert ["mirror images" in note for note in notes] == [True]
    expected, actual = (
        score_predictions(item, item.sample_path).values["all"] for item in (duets, left_handed)
    )
    assert actual == pytest.approx(expected, rel=1e-4)


def test_lying_persons_are_imported(tmp_path):
    lying = build_duet_recording("yard", 2)[..., [2, 1, 0]] * (1, 1, -1)
    lying[..., 2] -= lying[..., 2].min(axis=2, keepdims=True)
    np.save(write_dataset(tmp_path) / "yard" / "take_2.npy", convert_to_mm_y_up(lying))
    assert import_directory(tmp_path).window_counts["validation"] == 2 * 36


def test_short_recording_is_skipped_with_a_note(tmp_path):
    file, notes = write_dataset(tmp_path) / "yard" / "take_3.npy", []
    np.save(file, np.load(file)[:, :59])
    assert len(import_directory(tmp_path, note=notes.append).groups["yard"]) == 8
    assert notes == ["Skipped 1 (too short for a window): yard/take_3.npy."]


def test_every_skipped_file_is_named(tmp_path):
    notes = []
    write_dataset(tmp_path, MULTI_PERSON_TOML + 'ignore = ["hall/take_3"]\n')
    for name in "hall/take_10.bvh", "take_11.mat", "hall/._take_1.npy":
        (tmp_path / name).touch()
    (tmp_path / "linked").symlink_to(tmp_path / "hall")
    import_directory(tmp_path, note=notes.append)
    assert notes == [
        "Skipped 1 (hidden or metadata file): hall/._take_1.npy.",
        "Skipped 1 (link to a directory, which is not followed): linked/.",
        "Skipped 2 (not .npy or .npz): hall/take_10.bvh, take_11.mat.",
        "Skipped 1 (under split.ignore): hall/take_3.npy.",
    ]


def test_noisy_markers_and_a_brief_tracking_error_are_imported(tmp_path):
    random = np.random.default_rng(0)

    def add_noise(motion):
        noisy = motion + random.normal(0, 0.02, motion.shape)
        noisy[:, 40:45, 11] += 1
        return convert_to_mm_y_up(noisy)

    assert (
        import_directory(write_dataset(tmp_path, transform=add_noise)).window_counts["test"] == 28
    )


def test_links_that_are_not_bones_need_rigid_bones_false(tmp_path):
    joints = '["pelvis", "left_wrist", "right_wrist"]'
    keys = {"joints": joints, "parents": [1, -1, 1], "head": None, "feet": None, "trunk": None}
    toml = edit_toml(MULTI_PERSON_TOML, **keys, up='"y"\nkeep_joints = [0, 11, 14]')
    with pytest.raises(MotionboardError, match=r"do not keep their length.*rigid_bones = false"):
        import_directory(write_dataset(tmp_path, toml))
    write_dataset(tmp_path, edit_toml(toml, up='"y"\nrigid_bones = false'))
    assert import_directory(tmp_path).protocol.joints == 3


def test_incompatible_built_in_model_reports_the_mismatch(duets, solos):
    for model, benchmark, reason in [
        ("socialtgcn", duets, "18 joints, not 15; 25 frames a second, not 15"),
        ("sld", solos, "HumanEva-I need 60 frames a second, not 15"),
        ("sld", duets, "sld is for the stochastic protocol"),
    ]:
        with pytest.raises(MotionboardError, match=reason):
            parse_run_config(model, {}, [0]).get_hyperparameters(benchmark)


def test_built_in_models_accept_custom_data_with_their_protocol(tmp_path, synthetic_benchmark):
    names = [joint.name for joint in SKELETON.joints]
    for number in range(3):
        motion = np.delete(generate_recording("park", 2, 225, number)[:, ::3], [2, 6], axis=2)
        np.save(tmp_path / f"{number}.npy", motion)
    (tmp_path / "own.toml").write_text(
        f"""protocol = "multi-person"
        frame_rate = 25
        recordings = {{units = "m", up = "z"}}
        skeleton = {{joints = {names}, parents = {SKELETON.parents}, root = {SKELETON.root}}}
        windows = {{observed = 25, future = 50, shortest_future = 25, horizons_ms = [1000]}}
        split = {{train = ["0", "1"], test = ["2"]}}"""
    )
    own, mrt = import_directory(tmp_path), parse_run_config("mrt", {}, [0])
    assert find_compatible_protocol(own.protocol) is synthetic_benchmark.protocol
    assert mrt.get_hyperparameters(own) == mrt.get_hyperparameters(synthetic_benchmark)
    static = predict_parameter_free("zero-velocity", own.protocol, own.scenes["motion"].observed)
    assert score_predictions(own, {"anything": static[:, :, :25]}).value("gjpe", 1000) > 0
