"""A quicker way to run the MLPs of networks.py. It computes the same, to rounding, and DDP treats it like any module.

On an AMD processor torch's tanh is ten times slower than NumPy's, and would take a fifth of an update. NumPy's needs a
backward of our own. One for each tanh would cost more than it saves on an Intel processor, so one covers the MLP.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LAYERS = [nn.Linear, nn.Tanh, nn.Linear, nn.Tanh, nn.Linear]


def accelerated(network: nn.Sequential) -> nn.Module:
    """Return a module that shares the network's parameters. A network that is no such MLP is returned as it is."""
    mlp, rest = list(network)[:5], list(network)[5:]
    if [type(layer) for layer in mlp] != _LAYERS:
        return network
    quick = _FastMlp(nn.Sequential(*mlp))
    return nn.Sequential(quick, *rest) if rest else quick


class _FastMlp(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers, self._weights = layers, list(layers.parameters())

    def forward(self, inputs: Tensor) -> Tensor:
        """[B, ..., inputs] to [B, ..., outputs]. The inputs get no gradient."""
        if inputs.dim() > 2:
            return torch.unflatten(self.forward(inputs.flatten(0, -2)), 0, inputs.shape[:-1])
        if torch.is_grad_enabled():
            return _Node.apply(inputs, *self._weights)  # type: ignore[no-any-return]
        return _activations(inputs, *self._weights)[-1]


def _activations(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, w3: Tensor, b3: Tensor) -> list[Tensor]:
    hidden1 = _tanh_in_place(nn.functional.linear(x, w1, b1))
    hidden2 = _tanh_in_place(nn.functional.linear(hidden1, w2, b2))
    return [hidden1, hidden2, nn.functional.linear(hidden2, w3, b3)]


def _tanh_in_place(values: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return values.tanh_()
    array = values.numpy()
    np.tanh(array, out=array)
    return values


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, *weights: Tensor) -> Tensor:
        hidden1, hidden2, outputs = _activations(x, *weights)
        context.save_for_backward(x, hidden1, hidden2, weights[2], weights[4])
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """The chain rule, from the last layer to the first. `gradN` is the gradient of layer N's output before tanh."""
        (x, hidden1, hidden2, w2, w3), (grad3,) = context.saved_tensors, gradients
        grad2 = _through_tanh(grad3.mm(w3), hidden2)
        grad1 = _through_tanh(grad2.mm(w2), hidden1)
        # The first layer's product is transposed: with few inputs, torch is up to five times as fast that way round.
        of_weights = x.t().mm(grad1).t().contiguous(), grad2.t().mm(hidden1), grad3.t().mm(hidden2)
        return None, of_weights[0], grad1.sum(0), of_weights[1], grad2.sum(0), of_weights[2], grad3.sum(0)


def _through_tanh(gradient: Tensor, outputs: Tensor) -> Tensor:
    """Multiply the gradient by tanh's derivative, 1 - outputs², in place."""
    torch.ops.aten.tanh_backward.grad_input(gradient, outputs, grad_input=gradient)
    return gradient
