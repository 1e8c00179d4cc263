"""The graph network of Mao et al. (2019), on (batch, nodes, features)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator import multi_person as mp
from motionboard.models.blocks.layers import (
    BatchNorm,
    Dropout,
    apply_half_tanh_,
    apply_linear,
    is_sigmoid_faster,
)

_STACK_WIDTH = 256
_STACK_BLOCKS = 12


@dataclass(frozen=True)
class Graph:
    nodes: int
    width: int
    blocks: int
    dropout: float = 0
    biased_blocks: bool = True
    linear: Callable[[Tensor, Tensor], Tensor] = apply_linear


class GraphLayer(nn.Module):
    """Mixes features by `weight` and nodes by the learned adjacency `att`."""

    def __init__(self, inputs: int, outputs: int, graph: Graph, *, biased: bool = True) -> None:
        super().__init__()
        bound, nodes, self._linear = outputs**-0.5, graph.nodes, graph.linear
        self.weight = nn.Parameter(torch.empty(inputs, outputs).uniform_(-bound, bound))
        self.att = nn.Parameter(torch.empty(nodes, nodes).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound)) if biased else None

    def forward(self, nodes: Tensor, codes: Tensor | None = None) -> Tensor:
        """Apply the layer, appending `codes`, (batch, samples, features), to every node.

        The output batch is then batch x samples. Each graph is mixed once for all its samples, and
        each code once for all nodes.
        """
        return self.add_bias_(self.apply_without_bias(nodes, codes))

    def add_bias_(self, mixed: Tensor) -> Tensor:
        return mixed if self.bias is None else mixed.add_(self.bias)

    def apply_without_bias(self, nodes: Tensor, codes: Tensor | None) -> Tensor:
        if codes is None:
            return self._mix(self._linear(nodes, self.weight.T))
        node_weight, code_weight = self.weight.split([nodes.shape[-1], codes.shape[-1]])
        shared, gains = self._mix(nodes @ node_weight)[:, None], self.att.sum(dim=1, keepdim=True)
        return shared.addcmul(gains, (codes @ code_weight)[:, :, None]).flatten(0, 1)

    def _mix(self, nodes: Tensor) -> Tensor:
        # A plain `att @ ...` would copy the whole batch into another layout and back.
        return torch.bmm(self.att.expand(nodes.shape[0], -1, -1), nodes)


class _Unit(nn.Module):
    """A graph layer, then batch norm over every node and feature, tanh and dropout."""

    def __init__(self, inputs: int, graph: Graph, *, biased: bool) -> None:
        super().__init__()
        self.gc1 = GraphLayer(inputs, graph.width, graph, biased=biased)
        self.bn1, self.dropout = BatchNorm(graph.nodes * graph.width), Dropout(graph.dropout)

    def apply_layer(
        self, layer: GraphLayer, norm: BatchNorm, nodes: Tensor, codes: Tensor | None = None
    ) -> Tensor:
        """Apply `layer`, `norm`, tanh and dropout. CPU inference folds the bias into the norm."""
        mixed = layer.apply_without_bias(nodes, codes)
        if is_sigmoid_faster(mixed) and not (norm.training or torch.is_grad_enabled()):
            return norm.apply_with_tanh_(mixed, layer.bias)
        flat = layer.add_bias_(mixed).flatten(1)
        activated = (
            apply_half_tanh_(norm(flat, gain=2)) if is_sigmoid_faster(flat) else norm(flat).tanh()
        )
        result: Tensor = self.dropout(activated).view_as(mixed)
        return result


class _Block(_Unit):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.width, graph, biased=graph.biased_blocks)
        self.gc2 = GraphLayer(graph.width, graph.width, graph, biased=graph.biased_blocks)
        self.bn2 = BatchNorm(graph.nodes * graph.width)

    def forward(self, nodes: Tensor) -> Tensor:
        hidden = self.apply_layer(self.gc1, self.bn1, nodes)
        return nodes + self.apply_layer(self.gc2, self.bn2, hidden)


class GraphEncoder(_Unit):
    """An input layer followed by residual blocks. `inputs` includes the features of a code."""

    def __init__(self, inputs: int, graph: Graph) -> None:
        super().__init__(inputs, graph, biased=True)
        self.gcbs = nn.Sequential(*(_Block(graph) for _ in range(graph.blocks)))

    def forward(self, nodes: Tensor, codes: Tensor | None = None) -> Tensor:
        hidden: Tensor = self.gcbs(self.apply_layer(self.gc1, self.bn1, nodes, codes))
        return hidden


class GraphDecoder(GraphEncoder):
    """A graph encoder followed by an output layer without activation."""

    def __init__(self, inputs: int, outputs: int, graph: Graph) -> None:
        super().__init__(inputs, graph)
        self.gc7 = GraphLayer(graph.width, outputs, graph)

    def forward(self, nodes: Tensor, codes: Tensor | None = None) -> Tensor:
        decoded: Tensor = self.gc7(super().forward(nodes, codes))
        return decoded


class GraphStack(GraphDecoder):
    """Refines (persons, nodes, features), whose nodes are the coordinates of a pose."""

    def __init__(self, features: int, dropout: float, nodes: int = mp.COORDINATES) -> None:
        # `apply_linear` is no faster for a batch of a few persons.
        graph = Graph(nodes, _STACK_WIDTH, _STACK_BLOCKS, dropout, linear=functional.linear)
        super().__init__(features, features, graph)

    def forward(self, nodes: Tensor, codes: Tensor | None = None) -> Tensor:
        return nodes + super().forward(nodes, codes)
