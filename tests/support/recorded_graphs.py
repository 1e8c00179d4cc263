"""A CPU stand-in for CUDA graphs, which replays recorded operations on their original buffers."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These read a value on the host, have a data-dependent shape, or build a tensor from host data.
HOST_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"}


def list_tensors(tree):
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in list_tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


class OperationRecorder(TorchDispatchMode):
    """Records operations, and rejects those that a GPU could not run without the host."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        has_mask = name in {"index", "index_put", "index_put_"} and any(
            index.dtype == torch.bool for index in list_tensors(args[1])
        )
        if name in HOST_OPERATIONS or has_mask:
            raise RuntimeError(f"{func} needs the host")
        self.inspect_arguments(list_tensors((args, *kwargs.values())))
        return self.run_operation(func, args, kwargs)

    def run_operation(self, func, args, kwargs):
        outputs = func(*args, **kwargs)
        self.operations.append((func, args, kwargs, outputs))
        return outputs

    def inspect_arguments(self, tensors):
        pass


class RecordedGraph(OperationRecorder):
    def __init__(self):
        super().__init__()
        self.initial_storages = {}

    def inspect_arguments(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.data_ptr() not in self.initial_storages:
                self.initial_storages[storage.data_ptr()] = storage, storage.clone()

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, outputs in self.operations:
            if func.is_view or func.namespace == "profiler":
                continue
            results = func(*args, **kwargs)
            for buffer, result in zip(list_tensors(outputs), list_tensors(results), strict=True):
                if buffer is not result:
                    buffer.data.copy_(result)


class RecordingBackend:
    """Has the methods of `CudaGraphBackend`."""

    def __init__(self):
        self.capture_count = self.replay_count = 0

    def warm_up(self, function):
        return function()

    def capture(self, function):
        graph = RecordedGraph()
        try:
            with torch.random.fork_rng([]), graph:
                outputs = function()
        finally:
            # A real capture runs nothing.
            for storage, initial in graph.initial_storages.values():
                storage.copy_(initial)
        self.capture_count += 1

        def replay():
            self.replay_count += 1
            graph.replay()

        return replay, outputs
