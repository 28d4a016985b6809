"""All that a rank learns: two networks, their optimizers and the normalisers."""

import copy
import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from course_lib.rl.envs import Spaces
from course_lib.rl.networks import policy_for, value_for
from course_lib.rl.normalisers import Normalisers


class _Pair(nn.Module):
    def __init__(self, policy: nn.Module, value: nn.Module) -> None:
        super().__init__()
        self.policy, self.value = policy, value

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy(observations), self.value(observations).squeeze(-1)


class Agent:
    """The networks share nothing but a DDP wrapper, so that one all-reduce carries the gradients of both."""

    def __init__(
        self, spaces: Spaces, seed: int, device: torch.device, dtype: torch.dtype, normalize: str = "none"
    ) -> None:
        """Collective: DDP's constructor copies rank 0's weights to every rank."""
        self.spaces, self.device = spaces, device
        self.normalisers = Normalisers(spaces, normalize).to(device)
        torch.manual_seed(seed)  # for the weights only: all other randomness has generators of its own
        self.policy = policy_for(spaces).to(device, dtype)
        self.value = value_for(spaces).to(device, dtype)
        # Learn through this. It maps observations to the policy's outputs and the values [...].
        self.ddp_model: nn.Module = _Pair(self.policy, self.value)
        if dist.get_world_size() > 1:  # alone, the wrapper would cost time and average nothing
            self.ddp_model = DDP(self.ddp_model, device_ids=[device] if device.type == "cuda" else None)
        self.optimizers = {
            "policy_optimizer": torch.optim.Adam(self.policy.parameters(), eps=1e-5, fused=True),
            "value_optimizer": torch.optim.Adam(self.value.parameters(), eps=1e-5, fused=True),
        }
        self._gradients = [_flat_gradient(self.policy), _flat_gradient(self.value)]

    def actor(self) -> nn.Module:
        """Return the policy to collect with. For an MLP that is a copy on the CPU, which saves two transfers a step."""
        policy = self.normalisers.in_front_of(self.policy)
        stays = self.device.type == "cpu" or self.spaces.observations == "image"
        return policy if stays else copy.deepcopy(policy).cpu()

    def step(self, loss: Tensor, lr: float, max_grad_norm: float) -> None:
        """Descend a loss that was computed through `ddp_model`. Collective: `backward` averages the gradients."""
        loss.backward()
        for optimizer, gradient in zip(self.optimizers.values(), self._gradients, strict=True):
            gradient *= (max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1)  # after averaging, so all clip alike
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            gradient.zero_()

    def check_finite(self, losses: Tensor, update: int) -> None:
        """Given losses of all ranks, either all raise or none does, since their weights are the same."""
        if not (
            losses.isfinite().all() and nn.utils.parameters_to_vector(self.ddp_model.parameters()).isfinite().all()
        ):
            raise FloatingPointError(
                f"The losses or weights of update {update} are not finite, though all that the environments returned "
                "was. Lower the learning rate, or scale down large observations and rewards."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the agent's part of a checkpoint. No key has a wrapper's `module.` prefix."""
        sizes = {
            "spaces": dataclasses.asdict(self.spaces),
            "inputs": self.spaces.inputs,
            "actions": self.spaces.actions,
        }
        return {name: part.state_dict() for name, part in self._parts().items()} | sizes

    def load_state_dict(self, contents: dict[str, Any]) -> None:
        """Every rank must load the same contents: DDP copies weights only in its constructor."""
        for name, part in self._parts().items():
            part.load_state_dict(contents[name])

    def _parts(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {"policy": self.policy, "value": self.value, "normalisers": self.normalisers, **self.optimizers}


def _flat_gradient(network: nn.Module) -> Tensor:
    """Make the network's gradients views of one vector. For a small network, clipping each apart is what takes time."""
    parameters = list(network.parameters())
    flat = torch.zeros_like(nn.utils.parameters_to_vector(parameters))
    for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat
