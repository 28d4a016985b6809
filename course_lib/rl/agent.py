"""All that a rank learns: two networks, their optimizer and the normalisers."""

import copy
import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as DDP

from course_lib.rl.envs import Spaces
from course_lib.rl.fast_mlp import accelerated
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
        self._pair = _Pair(accelerated(self.policy), accelerated(self.value))
        # Learn through this. It maps observations to the policy's outputs and the values [...].
        self.ddp_model: nn.Module = self._pair
        if dist.get_world_size() > 1:  # alone, the wrapper would cost time and average nothing
            self.ddp_model = DDP(self._pair, device_ids=[device] if device.type == "cuda" else None)
        self._parameters = {"policy": list(self.policy.parameters()), "value": list(self.value.parameters())}
        # Adam treats each weight apart, so one optimizer does what two would. It saves 6% of a small update.
        self._optimizer = torch.optim.Adam(self._pair.parameters(), eps=1e-5, fused=True)

    def values_of(self, observations: Tensor) -> Tensor:
        """Return values [...] to compute targets from. They do not pass the wrapper, so no loss may use them."""
        with torch.no_grad():
            values: Tensor = self._pair.value(observations)
        return values.squeeze(-1)

    def actor(self) -> nn.Module:
        """Return the policy to collect with. For an MLP that is a copy on the CPU, which saves two transfers a step."""
        policy = self.normalisers.in_front_of(self._pair.policy)
        stays = self.device.type == "cpu" or self.spaces.observations == "image"
        return policy if stays else copy.deepcopy(policy).cpu()

    def step(self, loss: Tensor, lr: float, max_grad_norm: float) -> None:
        """Descend a loss that was computed through `ddp_model`. Collective: `backward` averages the gradients."""
        loss.backward()
        for parameters in self._parameters.values():
            _clip_gradients(parameters, max_grad_norm)  # after averaging, so that all ranks clip alike
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()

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
        return {name: part.state_dict() for name, part in self._parts().items()} | self._optimizer_states() | sizes

    def load_state_dict(self, contents: dict[str, Any]) -> None:
        """Every rank must load the same contents: DDP copies weights only in its constructor."""
        for name, part in self._parts().items():
            part.load_state_dict(contents[name])
        whole, offset = self._optimizer.state_dict(), len(self._parameters["policy"])
        of_value = {offset + index: state for index, state in contents["value_optimizer"]["state"].items()}
        self._optimizer.load_state_dict(whole | {"state": contents["policy_optimizer"]["state"] | of_value})

    def _parts(self) -> dict[str, nn.Module]:
        return {"policy": self.policy, "value": self.value, "normalisers": self.normalisers}

    def _optimizer_states(self) -> dict[str, Any]:
        """A checkpoint holds Adam's state as that of one optimizer for each network."""
        group, states = self._optimizer.state_dict()["param_groups"][0], self._optimizer.state
        return {
            f"{name}_optimizer": {
                "state": {index: states[it] for index, it in enumerate(parameters) if it in states},
                "param_groups": [group | {"params": list(range(len(parameters)))}],
            }
            for name, parameters in self._parameters.items()
        }


def _clip_gradients(parameters: list[nn.Parameter], max_norm: float) -> None:
    """As `nn.utils.clip_grad_norm_`, whose sorting of the tensors by device would add 8% to a small update."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients]))
    torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
