"""Results are decoded by the protocol version that stored them, and gain newer metrics."""

import io
from importlib import import_module

import numpy as np
import pytest
import safetensors.torch
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import select

from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.formats.prediction_sources import open_as_files
from motionboard.evaluator.limbs import LIMB_METRICS
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.store.accounts import users
from motionboard.store.evaluations.service import decode_means
from motionboard.store.jobs import leases
from motionboard.store.leaderboard.entries import load_entries
from motionboard.store.submissions import service as submission_service
from motionboard.store.tables import Evaluation, Job, Submission
from motionboard.store.training import service as training_service
from motionboard.store.validation import Details
from motionboard.worker.runner import drain_queue
from tests.support import checkpoints
from tests.support.predictions import encode_npz, predict_damped, predict_each_scene

MODEL = "socialtgcn.paper-no-social"
MIGRATION = "motionboard.migrations.versions.c3d81f5a92e7_queue_the_pose_error_at_2000_ms"
LIMB_MIGRATION = "motionboard.migrations.versions.a7d52c9e04b1_queue_the_limb_metrics"
VERSION_1_KEYS = [
    f"{metric}@{ms}"
    for metric in ("gjpe", "ajpe", "rfde", "rfde_head")
    for ms in (80, 160, 320, 400, 560, 720, 1000)
]
STOCHASTIC_KEYS = [f"{name}@mean" for name in ("ade", "fde", "mmade", "mmfde", "apd", "apde")]


@pytest.mark.parametrize(
    ("protocol", "layouts"),
    [
        (MULTI_PERSON, {1: VERSION_1_KEYS, 2: [*VERSION_1_KEYS, "gjpe_2s@2000"]}),
        (H36M, {1: STOCHASTIC_KEYS, 2: STOCHASTIC_KEYS}),
        (HUMANEVA, {1: STOCHASTIC_KEYS, 2: STOCHASTIC_KEYS}),
    ],
)
def test_stored_layout_of_each_version_is_fixed(protocol, layouts):
    assert {
        version: [protocol.window_columns[row].key for row in protocol.get_stored_rows(version)]
        for version in range(1, protocol.version + 1)
    } == layouts


def test_means_are_never_reshaped_to_another_versions_layout(synthetic_benchmark):
    stored = np.arange(28 * 25, dtype="<f8").reshape(28, 25)
    means = decode_means(synthetic_benchmark, stored.tobytes(), 1)
    np.testing.assert_array_equal(means, [*stored, np.full(25, np.nan)])
    assert decode_means(synthetic_benchmark, stored.tobytes(), 3) is None
    with pytest.raises(ValueError, match="cannot reshape"):
        decode_means(synthetic_benchmark, stored.tobytes(), 2)


def remove_new_metric(scores):
    return {
        scene: {key: value for key, value in row.items() if "gjpe_2s" not in key}
        for scene, row in scores.items()
    }


def run_migration(site, module_name=MIGRATION):
    """Apply the migration, and return the queue of each job."""
    with site.engine.begin() as connection:
        with Operations.context(MigrationContext.configure(connection)):
            import_module(module_name).upgrade()
        return connection.scalars(select(Job.queue)).all()


def downgrade_to_version_1(evaluation):
    evaluation.protocol_version = 1
    evaluation.scores = remove_new_metric(evaluation.scores)
    if evaluation.scores_by_seed:
        evaluation.scores_by_seed = list(map(remove_new_metric, evaluation.scores_by_seed))
    arrays = np.load(io.BytesIO(evaluation.window_errors))
    evaluation.window_errors = encode_npz({k: arrays[k] for k in arrays if "gjpe_2s" not in k})
    means = np.frombuffer(evaluation.recording_means).reshape(29, -1)
    evaluation.recording_means = means[:28].tobytes()


def test_version_1_results_keep_their_values_and_gain_the_new_metric(stopped_site, raw_directory):
    site, private = stopped_site.site, ["S0_27", "S1_3", "S2_1", "S3_7", "S4_1"]
    benchmark = import_mi_motion(raw_directory, site.home, "cup", private=private)
    admin = users.add_user(site, "host", "a long enough password", admin=True)
    for method in "Stored", "Deleted", "Different":
        with open_as_files(predict_each_scene(benchmark, predict_damped)) as files:
            submission_service.submit_files(site, admin, benchmark, Details(method=method), files)
    drain_queue(site, "score")

    def load_by_method():
        entries = (
            entry for partition in benchmark.partitions for entry in load_entries(site, partition)
        )
        return {(entry.method, entry.evaluation_id): entry for entry in entries}

    original = load_by_method()
    with site.begin_transaction() as session:
        for evaluation, submission in session.execute(
            select(Evaluation, Submission).join(Submission)
        ):
            downgrade_to_version_1(evaluation)
            if submission.method == "Deleted":
                submission.files = [file | {"deleted_at": "2026"} for file in submission.files]
            if submission.method == "Different":
                park = evaluation.scores["park"] | {"gjpe@400": 1.0}
                evaluation.scores = evaluation.scores | {"park": park}
    before = load_by_method()
    assert run_migration(site) == ["score"] * 4
    drain_queue(site, "score")

    after = load_by_method()
    assert len(after) == 2 * 5
    for key, entry in after.items():
        is_backfilled = entry.method not in ("Deleted", "Different")
        expected = (original if is_backfilled else before)[key]
        assert entry.protocol_version == 1 + is_backfilled
        np.testing.assert_equal(entry.values, expected.values)
        np.testing.assert_equal(entry.recording_means, expected.recording_means)
        np.testing.assert_equal(before[key].recording_means[:28], entry.recording_means[:28])


@pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)
@pytest.mark.usefixtures("forked_children")
def test_checkpoint_and_multi_seed_results_gain_the_new_metric(
    stopped_site, tiny_directory, tmp_path
):
    site = stopped_site.site
    benchmark = import_mi_motion(tiny_directory, site.home, "small")
    admin = users.add_user(site, "host", "a long enough password", admin=True)
    (graph := tmp_path / "model.onnx").write_bytes(checkpoints.build_zero_velocity_graph())
    files = [NamedFile(graph.name, graph)]
    submission_service.submit_files(site, admin, benchmark, Details(method="Graph"), files)
    paths = [tmp_path / f"{seed}.safetensors" for seed in range(2)]
    for path, scale in zip(paths, (0.1, 0.2), strict=True):
        weights = checkpoints.build_seeded_weights(MODEL)
        safetensors.torch.save_file({key: scale * value for key, value in weights.items()}, path)
    run = training_service.start_run(site, admin, benchmark, MODEL, {"epochs": 1}, range(2))
    history = [{"epoch": 1, "loss": 1, "validation_mm": 1}]
    progress = [{"seed": seed, "best_epoch": 1, "history": history} for seed in range(2)]
    training_service.finish_run(site, leases.acquire_lease(site, run), progress, paths, {})

    def process_jobs():
        for queue in "score", "infer":
            drain_queue(site, queue)
        columns = "protocol_version", "scores", "scores_by_seed", "recording_means", "cost"
        query = select(*(getattr(Evaluation, name) for name in columns)).order_by(Evaluation.id)
        with site.open_read_session() as session:
            return session.execute(query).all()

    expected = process_jobs()
    [(first_seed, second_seed)] = [row.scores_by_seed for row in expected if row.scores_by_seed]
    assert first_seed["all"]["gjpe_2s@2000"] != second_seed["all"]["gjpe_2s@2000"]
    with site.begin_transaction() as session:
        for evaluation in session.scalars(select(Evaluation)):
            downgrade_to_version_1(evaluation)
    assert sorted(run_migration(site)) == ["infer", "infer", "score", "score"]
    assert process_jobs() == expected


@pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)
def test_stochastic_results_keep_their_plausibility_and_gain_the_limb_metrics(
    stopped_site, humaneva_archive
):
    site = stopped_site.site
    benchmark = PRESETS["humaneva"].import_dataset(humaneva_archive, site.home, "solo")
    admin = users.add_user(site, "host", "a long enough password", admin=True)
    with open_as_files(benchmark.sample_path) as files:
        submission_service.submit_files(site, admin, benchmark, Details(method="Stored"), files)
    drain_queue(site, "score")
    expected = {}
    with site.begin_transaction() as session:
        for evaluation in session.scalars(select(Evaluation)):
            rows = {s: row | {"frozen@1000": 1.5} for s, row in evaluation.plausibility.items()}
            expected[evaluation.id], evaluation.protocol_version = rows, 1
            evaluation.plausibility = {
                scene: {k: v for k, v in row.items() if k.split("@")[0] not in LIMB_METRICS.entries}
                for scene, row in rows.items()
            }
            assert len(evaluation.plausibility["all"]) == len(rows["all"]) - 5
    assert run_migration(site, LIMB_MIGRATION) == ["score"] * 3
    drain_queue(site, "score")
    with site.open_read_session() as session:
        query = select(Evaluation.id, Evaluation.plausibility).filter_by(protocol_version=2)
        assert dict(session.execute(query).all()) == expected
