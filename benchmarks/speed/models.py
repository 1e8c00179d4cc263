"""Time the baselines' inference and training against unoptimised implementations."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import measure_medians_ms, measure_seconds, print_result
from benchmarks.stack import Installation, kill_process_group
from motionboard import Client, export_onnx
from motionboard.evaluator.benchmark import Benchmark
from motionboard.models.baselines.sld import SLD
from motionboard.models.blocks.layers import Dropout
from motionboard.models.checkpoints.state_dicts import write_weights
from motionboard.models.devices import describe_device, has_bfloat16, select_device
from motionboard.models.factory import build_network
from motionboard.models.inference.predictor import generate_random_windows
from motionboard.models.inference.torch_predictor import run_network
from motionboard.models.network import Network
from motionboard.models.registry import MODELS
from motionboard.models.trainer import Trainer
from motionboard.models.training.window_data import Batch, ShuffledBatchSampler, load_windows

_BASELINES = ("hri", "mrt", "tbiformer", "socialtgcn")
_STOCHASTIC_MODELS = ("stars", "gsps", "dlow", "divsamp", "belfusion", "humanmac")
_WINDOWS_PER_SCENE = 16


def measure_inference(benchmark: Benchmark) -> None:
    device = select_device("auto")
    scenes = [
        torch.tensor(scene.observed[:_WINDOWS_PER_SCENE], device=device)
        for scene in benchmark.scenes.values()
    ]
    windows = [window for scene in scenes for window in scene.split(1)]

    def run_by_scene(network: Network) -> None:
        for scene in scenes:
            run_network(network, scene).cpu()

    @torch.inference_mode()
    def run_by_window(network: Network) -> None:
        for window in windows:
            network(window).cpu()

    for name in _BASELINES:
        network = build_network(MODELS[name]).to(device).eval()
        operations = (partial(operation, network) for operation in (run_by_scene, run_by_window))
        batched_ms, unbatched_ms = (
            ms / len(windows) for ms in measure_medians_ms(*operations, repeats=2)
        )
        summary = (
            f"{batched_ms:.2f} ms a window; one at a time {unbatched_ms:.2f}; "
            f"{unbatched_ms / batched_ms:.1f}× faster"
        )
        print_result(f"{name}, on {describe_device(device)}", summary)
    pair = (build_network(MODELS[name]).to(device).eval() for name in ("tandem", "socialtgcn"))
    operations = (partial(run_by_scene, network) for network in pair)
    batched_ms, socialtgcn_ms = (
        ms / len(windows) for ms in measure_medians_ms(*operations, repeats=7)
    )
    summary = (
        f"{batched_ms:.2f} ms a window; socialtgcn {socialtgcn_ms:.2f}; "
        f"{socialtgcn_ms / batched_ms:.1f}× faster"
    )
    print_result(
        f"tandem, on {describe_device(device)}", summary, target_met=socialtgcn_ms >= 5 * batched_ms
    )


def measure_training(benchmark: Benchmark) -> None:
    device = select_device("auto")
    batch = ShuffledBatchSampler(load_windows(benchmark, device), 32).list_batches(0, 0)[0]

    def run_step(trainer: Trainer, batch: Batch) -> None:
        trainer.run_step(batch).item()

    for name in _BASELINES:
        optimized, unoptimized = (
            Trainer(MODELS[name], MODELS[name].merge_hyperparameters(changes), 0, benchmark, device)
            for changes in ({}, {"mixed_precision": 0})
        )
        for module in unoptimized.network.modules():
            if isinstance(module, Dropout):
                module.forward = torch.nn.Dropout(module.p).forward  # type: ignore[method-assign]
        optimized_ms, unoptimized_ms = measure_medians_ms(
            partial(run_step, optimized, batch), partial(run_step, unoptimized, batch), repeats=2
        )
        summary = (
            f"{optimized_ms:.0f} ms; float32 with torch's dropout {unoptimized_ms:.0f}; "
            f"{unoptimized_ms / optimized_ms:.1f}× faster"
        )
        print_result(f"{name}, in {'bfloat16' if has_bfloat16(device) else 'float32'}", summary)


def measure_sld() -> None:
    network = build_network(MODELS["sld"]).eval()
    assert isinstance(network, SLD)
    window = torch.tensor(generate_random_windows(network.protocol, 1, 1))
    queries = torch.cat(list(network.anchor_input.values()))

    def concatenate_codes(encoding: Tensor, codes: Tensor) -> Tensor:
        shape = (*encoding.shape[:2], len(codes), -1)
        return torch.cat([codes.expand(shape), encoding.expand(shape)], dim=-1)

    def run_unshared() -> None:
        encoding = network.encode(window)
        pooled = network.st_gcnns_compress(concatenate_codes(encoding, queries)).mean(dim=(0, 1))
        network.st_gcnns_decoder(
            concatenate_codes(encoding, network.direction(network.down_fc(pooled)))
        )

    steer = partial(
        network.steer, window, 0, torch.ones(int(network.hyperparameters["directions"]))
    )
    with torch.inference_mode():
        shared_ms, unshared_ms, steered_ms = measure_medians_ms(
            partial(network, window), run_unshared, steer, repeats=3
        )
    summary = (
        f"{shared_ms:.0f} ms a window; sharing nothing {unshared_ms:.0f}; "
        f"{unshared_ms / shared_ms:.1f}× faster"
    )
    print_result("sld's 50 futures, on cpu", summary)
    print_result("sld, one future steered", f"{steered_ms:.0f} ms")


def measure_sampling() -> None:
    device = select_device("auto")
    for name in _STOCHASTIC_MODELS:
        network = build_network(MODELS[name]).to(device)
        windows = torch.tensor(generate_random_windows(network.protocol, 2, 1), device=device)
        [elapsed_ms] = measure_medians_ms(lambda: run_network(network, windows).cpu(), repeats=1)  # noqa: B023
        print_result(
            f"{name}'s 50 futures, on {describe_device(device)}",
            f"{elapsed_ms / 2:,.0f} ms a window",
        )


def measure_interfaces(benchmark: Benchmark, site: Installation) -> None:
    """Time MRT as weights and as ONNX. Other models differ only in their time per window."""
    weights, graph = (site.home.with_name(f"mrt.{kind}") for kind in ("safetensors", "onnx"))
    if not weights.exists():
        network = build_network(MODELS["mrt"])
        write_weights(weights, network.state_dict(), {})
        print_result(
            "export_onnx", f"{measure_seconds(partial(export_onnx, network, graph)):.1f} s"
        )
    token = site.run_command("user", "add", benchmark.name, "--admin").stdout.split()[-1]
    web_server, client = site.start_server(), Client(site.url, token, progress=False)
    for file in weights, graph:
        submit = partial(client.submit, benchmark.name, file, method="Bench")
        print_result(
            f"Client.submit {file.name}, to the scores", f"{measure_seconds(submit):.1f} s"
        )
    kill_process_group(web_server)
    command = (
        "predict",
        weights,
        benchmark.get_download_path(),
        "-o",
        site.home.with_name("out.npz"),
    )
    elapsed_s = measure_seconds(lambda: site.run_command(*command).check_returncode())
    print_result(f"motionboard predict {weights.name}", f"{elapsed_s:.1f} s")
