"""The policy network and the value network. They share no parameter."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from course_lib.rl.envs import Spaces

HIDDEN = 64
_SMALLEST_SIDE = 6  # an image is halved until it is no larger
_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)


def make_policy(inputs: int, actions: int) -> nn.Sequential:
    """[..., inputs] to logits [..., actions]. The small last layer makes the first policy nearly uniform."""
    return policy_for(Spaces("vector", (inputs,), actions))


def make_value(inputs: int) -> nn.Sequential:
    """[..., inputs] to values [..., 1]."""
    return nn.Sequential(*_mlp(inputs), _linear(HIDDEN, 1, gain=1.0))


def policy_for(spaces: Spaces) -> nn.Sequential:
    """Observations [..., *shape] to the outputs that `rollout.choose` takes."""
    layers = [*_body(spaces), _linear(HIDDEN, spaces.actions, gain=0.01)]
    return nn.Sequential(*layers, _WithLogDeviations(spaces.actions)) if spaces.continuous else nn.Sequential(*layers)


def value_for(spaces: Spaces) -> nn.Sequential:
    """Observations [..., *shape] to values [..., 1]."""
    return nn.Sequential(*_body(spaces), _linear(HIDDEN, 1, gain=1.0))


def _body(spaces: Spaces) -> list[nn.Module]:
    if spaces.observations == "image":
        return [_Convolutions(spaces.shape), nn.ReLU()]
    if spaces.observations == "discrete":
        return [_OneHot(spaces.first_observation, spaces.inputs), nn.Tanh(), _linear(HIDDEN, HIDDEN), nn.Tanh()]
    return [nn.Flatten(-2), *_mlp(spaces.inputs)] if len(spaces.shape) == 2 else _mlp(spaces.inputs)


def _mlp(inputs: int) -> list[nn.Module]:
    return [_linear(inputs, HIDDEN), nn.Tanh(), _linear(HIDDEN, HIDDEN), nn.Tanh()]


class _OneHot(nn.Module):
    """A linear layer on one-hot observations, which comes down to looking up a column of its weights."""

    def __init__(self, first: int, count: int) -> None:
        super().__init__()
        self.first = first
        self.layer = _linear(count, HIDDEN)

    def forward(self, observations: Tensor) -> Tensor:
        return nn.functional.embedding(observations.long() - self.first, self.layer.weight.T) + self.layer.bias


class _Convolutions(nn.Module):
    """Images to [..., HIDDEN]. The channels are the first or the last dimension, whichever is shorter, or absent."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.channels_last = len(shape) == 3 and shape[-1] <= shape[0]
        self.size = (shape[-1], *shape[:2]) if self.channels_last else (1, *shape)[-3:]
        channels, height, width = self.size
        self.layers = nn.Sequential()
        while not self.layers or max(height, width) > _SMALLEST_SIDE:
            stride = 2 if max(height, width) > _SMALLEST_SIDE else 1
            outputs = 32 if self.layers else 16
            self.layers.extend([_initialised(nn.Conv2d(channels, outputs, 3, stride, 1, device="cpu")), nn.ReLU()])
            channels, height, width = outputs, math.ceil(height / stride), math.ceil(width / stride)
        self.last = _linear(channels * height * width, HIDDEN)

    def forward(self, images: Tensor) -> Tensor:
        leading = images.shape[: -len(self.shape)]
        pixels = images.to(self.last.weight.dtype)  # bytes become floats here, so that a quarter as much is copied
        pixels = pixels / 255 if images.dtype == torch.uint8 else pixels
        pixels = pixels.movedim(-1, -3) if self.channels_last else pixels
        features = self.layers(pixels.reshape(math.prod(leading), *self.size)).flatten(1)
        hidden: Tensor = self.last(features).reshape(*leading, HIDDEN)
        return hidden


class _WithLogDeviations(nn.Module):
    """Appends the Gaussians' log deviations, which are learned but do not depend on the observation."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.log_deviations = nn.Parameter(torch.zeros(actions, device="cpu"))

    def forward(self, means: Tensor) -> Tensor:
        return torch.cat([means, self.log_deviations.expand_as(means)], -1)


def _linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    return _initialised(nn.Linear(inputs, outputs, device="cpu"), gain)  # one generator, wherever it moves later


def _initialised(layer: _Layer, gain: float = math.sqrt(2)) -> _Layer:
    # In float32 the rounding of the QR decomposition inside would depend on the number of threads, and so of ranks.
    layer.weight.data.copy_(nn.init.orthogonal_(layer.weight.data.double(), gain))
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer
