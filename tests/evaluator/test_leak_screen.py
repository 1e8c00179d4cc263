"""The leak screen refuses blends with the answers, and scores motion that is predictable."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.leak_rates import (
    BETTER_MODEL,
    LEAKS,
    MULTI_PERSON_LEAKS,
    blend_answers,
    list_extrapolations,
)
from benchmarks.stack import wait_until
from motionboard.evaluator.formats.npy import NamedFile, wrap_array
from motionboard.evaluator.inference_cost import Limits
from motionboard.evaluator.leaks.screen import LeakRefusal
from motionboard.evaluator.multi_person.alignment import align_predictions
from motionboard.evaluator.multi_person.layout import group_arrays_by_scene
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.multi_person.presets import MI_MOTION
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.synthetic.dataset import write_raw_dataset
from motionboard.store.files import submission_files
from motionboard.store.jobs.queue import is_pending
from motionboard.store.tables import Submission
from motionboard.worker.handlers.checkpoint_scoring import score_checkpoint
from motionboard.worker.sandbox.process import Sandbox
from tests.support import checkpoints
from tests.support.predictions import (
    encode_npz,
    generate_noise,
    get_refusal_message,
    predict_damped,
    predict_diverse_samples,
    predict_each_scene,
    score_predictions,
)

SOURCES = ["inputs", "smoothed inputs", "smoothed next input", "dataset"]
LEAK_MESSAGE = "part of the true future"


def blend_scenes(benchmark, source, share=0.25, part="all"):
    return predict_each_scene(
        benchmark, lambda scene: blend_answers(scene, predict_damped(scene), source, share, part)
    )


@pytest.mark.parametrize("source", SOURCES)
def test_a_quarter_of_the_answer_in_one_scene_is_refused(benchmark, source):
    honest, messages = predict_each_scene(benchmark, predict_damped), set()
    for name, blend in blend_scenes(benchmark, source).items():
        messages |= {
            get_refusal_message(benchmark, {name: blend}),
            get_refusal_message(benchmark, honest | {name: blend}),
        }
    [message] = messages
    assert LEAK_MESSAGE in message


def test_a_smoothed_leak_in_some_windows_of_one_scene_is_refused(benchmark):
    honest = predict_each_scene(benchmark, predict_damped)
    for name, blend in blend_scenes(benchmark, "smoothed inputs", 1, "every third window").items():
        assert LEAK_MESSAGE in get_refusal_message(benchmark, {name: blend})
        assert LEAK_MESSAGE in get_refusal_message(benchmark, honest | {name: blend})


@pytest.mark.parametrize("leak", LEAKS + MULTI_PERSON_LEAKS, ids=str)
def test_a_leak_in_any_part_of_the_answer_is_refused(benchmark, leak):
    if leak.part == "last frame":
        # A quarter of one frame is near the limit of detection; see docs/performance.md.
        leak = leak._replace(share=0.5)
    with pytest.raises(LeakRefusal):
        score_predictions(benchmark, blend_scenes(benchmark, *leak))


def test_zero_velocity_is_scored_where_it_is_worst_in_the_controls(tmp_path):
    # In this dataset's indoor scene, its gain contrast alone exceeds both thresholds.
    write_raw_dataset(tmp_path / "raw", test_frames=1125, training_recordings=2, seed=7)
    benchmark = import_mi_motion(tmp_path / "raw", tmp_path, "long", sealed=False)
    zero_velocity = predict_each_scene(
        benchmark, lambda scene: scene.observed[:, :, -1:].repeat(50, axis=2)
    )
    assert score_predictions(benchmark, zero_velocity).value("gjpe") > 0


def test_a_better_model_is_scored_unless_some_windows_leak(benchmark):
    better = blend_scenes(benchmark, *BETTER_MODEL)
    assert score_predictions(benchmark, better).value("gjpe") > 0
    leaking = predict_each_scene(
        benchmark,
        lambda s: blend_answers(s, better[s.name], "smoothed inputs", 1, "every second window"),
    )
    assert LEAK_MESSAGE in get_refusal_message(benchmark, leaking)


def test_a_leak_in_every_third_stochastic_window_is_refused(real_stochastic_benchmark):
    scene = real_stochastic_benchmark.scenes["all"]
    samples = predict_diverse_samples(scene)
    blend = blend_answers(scene, samples, "smoothed inputs", 1, "every third window")
    assert LEAK_MESSAGE in get_refusal_message(real_stochastic_benchmark, {"all": blend})


def test_a_sealed_benchmark_refuses_a_quarter_of_the_answer(sealed_benchmark):
    message = get_refusal_message(sealed_benchmark, blend_scenes(sealed_benchmark, "dataset"))
    assert LEAK_MESSAGE in message
    assert "overlap" not in message


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", ["stochastic_benchmark", "real_stochastic_benchmark"])
def test_a_quarter_of_the_answer_in_one_sample_is_refused(request, name, source):
    benchmark = request.getfixturevalue(name)
    scene = benchmark.scenes["all"]
    blend = blend_answers(scene, predict_diverse_samples(scene), source, 0.25)
    assert LEAK_MESSAGE in get_refusal_message(benchmark, {"all": blend})
    rows, samples = np.arange(len(scene)), np.random.default_rng(0).integers(50, size=len(scene))
    blend[rows, 0], blend[rows, samples] = blend[rows, samples], blend[rows, 0]
    assert LEAK_MESSAGE in get_refusal_message(benchmark, {"all": blend})


def test_extrapolations_of_one_person_are_scored(stochastic_benchmark):
    for _, predictions in list_extrapolations(stochastic_benchmark):
        [(scene, predicted)] = predictions.items()
        assert (
            score_predictions(
                stochastic_benchmark, {"all": predicted, "all.ids": np.array(scene.ids)}
            ).value("ade")
            > 0
        )


def import_motion(raw_directory, directory, generate, *, is_sealed):
    """Import `generate(motion, seed)` of the raw recordings, (persons, frames, joints, 3)."""
    for seed, file in enumerate(sorted(raw_directory.glob("*/*.npy"))):
        # The screen reads no training recording, so those of the first scene suffice.
        code, number = file.stem.split("_")
        if code not in ("S0", "S4") and int(number) not in MI_MOTION.test_numbers[code]:
            continue
        (directory / file.parent.name).mkdir(exist_ok=True)
        np.save(directory / file.parent.name / file.name, generate(np.load(file), seed))
    return import_mi_motion(directory, directory / "home", "generated", sealed=is_sealed)


def test_an_exact_prediction_of_a_looped_animation_is_scored(raw_directory, tmp_path):
    period = 24

    def loop(motion, seed):
        jittered = motion + generate_noise(motion.shape, 0.05, seed)
        return jittered[:, (np.arange(530) + 7 * seed) % (3 * period)]

    looped = import_motion(raw_directory, tmp_path, loop, is_sealed=True)
    frames = 25 - period + np.arange(50) % period
    arrays = predict_each_scene(looped, lambda scene: scene.observed[:, :, frames])
    assert score_predictions(looped, arrays).value("gjpe", 1000) < 0.01


@pytest.mark.parametrize("period", [24, 24.5, 25, 25.3, 26])
@pytest.mark.parametrize(("amplitude_m", "jitter_m"), [(0.1, 0), (0.1, 0.003), (0.008, 0.0002)])
def test_a_period_near_one_second_is_not_cut_as_observed_frames(
    synthetic_benchmark, tmp_path, period, amplitude_m, jitter_m
):
    park, frequencies = synthetic_benchmark.scenes["park"], np.full((18, 1), 2 * np.pi / period)
    windows = generate_periodic(park.observed[:, :, 0], 75, frequencies, amplitude_m, jitter_m, 0)
    np.save(path := tmp_path / "park.npy", np.moveaxis(windows, 0, 2).astype(np.float32))
    periodic = replace(synthetic_benchmark, scenes={"park": replace(park, file=path)})
    predicted = fit_sinusoids(periodic.scenes["park"], frequencies)
    [arrays] = group_arrays_by_scene(periodic, [wrap_array("park", predicted)]).scenes
    aligned, notes = align_predictions(periodic, arrays)
    np.testing.assert_array_equal(aligned, predicted)
    assert notes == []


def test_an_exact_copy_of_the_input_is_cut_with_a_note_on_the_other_reading(synthetic_benchmark):
    park = synthetic_benchmark.scenes["park"]
    result = score_predictions(
        synthetic_benchmark, {"park": park.observed.take(range(50), axis=2, mode="clip")}
    )
    assert result.predictions[park].shape[2] == 25
    assert "also save the input as SCENE.observed" in result.notes[0]


def import_periodic(raw_directory, directory, frequencies, amplitude_m, jitter_m, is_sealed):
    def generate(motion, seed):
        # Raw files have 3 frames for each of the protocol's, and 50 units a metre.
        settings = frequencies / 3, 50 * amplitude_m, 50 * jitter_m, seed
        return generate_periodic(motion[:, 0].astype(np.float64), 530, *settings).swapaxes(0, 1)

    return import_motion(raw_directory, directory, generate, is_sealed=is_sealed)


def generate_periodic(pose, frame_count, frequencies, amplitude, jitter, seed):
    """Return (frames, *pose.shape): `pose` plus a sinusoid in each coordinate, and noise."""
    generator = np.random.default_rng(seed)
    times = np.arange(frame_count).reshape(-1, *[1] * pose.ndim)
    # The joints' phases differ little, so that bones nearly keep their length.
    offsets = generator.uniform(0, 2 * np.pi, 3) + generator.uniform(-0.1, 0.1, pose.shape)
    phases = frequencies * times + offsets
    return pose + amplitude * np.sin(phases) + generator.normal(0, jitter, phases.shape)


def fit_sinusoids(scene, frequencies):
    """Extrapolate a least-squares sinusoid in each coordinate; `frequencies` is (joints, 1)."""
    count = scene.protocol.observed
    phases = frequencies * np.arange(count + scene.protocol.future)
    basis = np.stack([np.ones_like(phases), np.sin(phases), np.cos(phases)], axis=-1)
    weights = basis[:, count:] @ np.linalg.pinv(basis[:, :count])
    return np.einsum("jtf,...fjc->...tjc", weights, scene.observed).astype(np.float32)


PERIODIC = pytest.mark.parametrize(
    ("frequency_range", "amplitude_m", "jitter_m"),
    [
        ((0.33, 0.33), 0.1, 0.003),
        ((0.33, 0.33), 0.1, 0),
        ((0.2, 0.7), 0.008, 0.003),
        ((0.2, 0.7), 0.008, 0.0002),
        ((0.33, 0.33), 0.001, 0.001),
    ],
    ids=["noisy", "exact", "many frequencies", "many frequencies, little noise", "near-static"],
)


@PERIODIC
@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_fitted_sinusoid_is_scored(
    raw_directory, tmp_path, is_sealed, frequency_range, amplitude_m, jitter_m
):
    frequencies = np.linspace(*frequency_range, 20)[:, None]
    settings = frequencies, amplitude_m, jitter_m, is_sealed
    periodic = import_periodic(raw_directory, tmp_path, *settings)
    kept = np.delete(frequencies, [2, 6], axis=0)
    result = score_predictions(
        periodic, predict_each_scene(periodic, lambda scene: fit_sinusoids(scene, kept))
    )
    assert result.value("gjpe") < 0.01 + 3000 * jitter_m
    if jitter_m:
        with pytest.raises(LeakRefusal):
            score_predictions(periodic, predict_each_scene(periodic, lambda scene: scene.windows))


@PERIODIC
def test_fitted_sinusoids_are_scored_as_samples(
    humaneva_archive, tmp_path, frequency_range, amplitude_m, jitter_m
):
    frequencies = np.linspace(*frequency_range, 15)[:, None]
    subjects = np.load(humaneva_archive, allow_pickle=True)["positions_3d"].item()
    for number, takes in enumerate(subjects.values()):
        for index, (title, take) in enumerate(takes.items()):
            settings = frequencies, min(amplitude_m, 0.008), jitter_m, [number, index]
            takes[title] = generate_periodic(take[0], len(take), *settings).astype(np.float32)
            takes[title][:, 0] = take[0, 0]
    np.savez(path := tmp_path / "periodic.npz", positions_3d=subjects)
    periodic = PRESETS["humaneva"].import_dataset(path, tmp_path / "home", "periodic", sealed=False)
    fitted = fit_sinusoids(periodic.scenes["all"], frequencies[1:])
    samples = fitted[:, None] + generate_noise((len(fitted), 50, 1, 14, 3), jitter_m)
    assert score_predictions(periodic, {"all": samples}).value("ade") < 1e-4 + 20 * jitter_m


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
def test_rescoring_hides_a_leak_and_deletes_nothing(server, board, owner, admin):
    honest = owner.submit_predictions(board, predict_each_scene(board, predict_damped), "Honest")
    before = owner.submit_predictions(board, predict_each_scene(board, predict_damped), "Leaking")
    # The stored file becomes one that an earlier version would have ranked.
    content = encode_npz(blend_scenes(board, "inputs", 0.5))
    with server.site.begin_transaction() as session:
        submission = session.get_one(Submission, before["id"])
        [file] = submission_files.list_stored_files(server.site, submission)
        file.path.write_bytes(content)
        changes = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        submission.files = [submission.files[0] | changes]

    for report in honest, before:
        assert admin.call_api("POST", f"/submissions/{report['id']}/rescore").is_success
    for report in honest, before:
        wait_until(lambda: not is_pending(server.site, Submission(id=report["id"])))  # noqa: B023
    after = owner.get_report(before["id"])
    assert after["rescoring_error"] is None
    assert LEAK_MESSAGE in after["hidden_because"]
    assert (after["status"], after["scores"]) == ("done", before["scores"])
    assert file.path.exists()
    assert [row["method"] for row in owner.get_leaderboard(board)["entries"]] == ["Honest"]


def test_a_table_of_blended_answers_is_refused_unless_it_is_a_reference(
    synthetic_benchmark, tmp_path
):
    park = synthetic_benchmark.scenes["park"]
    centres = park.protocol.compute_centre(park.observed)
    blend = blend_answers(park, predict_damped(park), "smoothed inputs", 0.25)
    nodes = [
        checkpoints.build_node("Sub", "inputs x", "gaps"),
        checkpoints.build_node("ReduceL2", "gaps axes", "distances", keepdims=0),
        checkpoints.build_node("ArgMin", "distances", "nearest"),
        checkpoints.build_node("Gather", "answers nearest", "y"),
    ]
    constants = [
        checkpoints.build_constant("inputs", park.observed - centres, np.float32),
        checkpoints.build_constant("answers", blend - centres, np.float32),
        checkpoints.build_constant("axes", [1, 2, 3, 4]),
    ]
    (path := tmp_path / "table.onnx").write_bytes(
        checkpoints.build_graph(nodes, constants, (1, 3, 25, 18, 3))
    )
    only_park = replace(
        synthetic_benchmark,
        scenes={"park": park},
        groups={"park": synthetic_benchmark.groups["park"]},
    )
    sandbox = Sandbox("cpu", Limits(), trusted=False)
    arguments = only_park, [NamedFile(path.name, path)], sandbox, lambda *_: None
    with pytest.raises(LeakRefusal, match=LEAK_MESSAGE):
        score_checkpoint(*arguments)
    result, _ = score_checkpoint(*arguments, screened=False)
    assert result.value("gjpe") < score_predictions(
        synthetic_benchmark, {"park": predict_damped(park)}
    ).value("gjpe", scene="park")
