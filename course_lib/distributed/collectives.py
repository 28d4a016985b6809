"""What the ranks must do together besides averaging gradients: vote, pool statistics and compare their weights."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from course_lib.distributed.placement import device_for_small_messages

T = TypeVar("T")


def any_rank(flag: bool, device: torch.device | str | None = None) -> bool:
    """Return True on every rank if `flag` is True on any. Collective. The default device suits the backend."""
    vote = torch.tensor(int(flag), device=device_for_small_messages() if device is None else device)
    dist.all_reduce(vote, op=dist.ReduceOp.MAX)
    return bool(vote)


def raise_on_all_ranks(work: Callable[[], T]) -> T:
    """Return what `work` returns on this rank. If it raises on any rank, raise on all. Collective; `work` must not be.

    The error is that of the lowest rank that failed, so the job ends with one cause and no "connection closed".
    """
    failure: Exception | None = None
    try:
        result = work()
    except Exception as error:
        failure = error
    failures: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure and _portable(failure))
    for rank, theirs in enumerate(failures):
        if theirs:
            raise failure if failure and rank == dist.get_rank() else theirs
    return result


def _portable(error: Exception) -> Exception:
    """Return an error that other ranks can unpickle, which one of a user's own classes may not be."""
    if type(error).__module__ in ("builtins", "course_lib.errors") and all(
        isinstance(a, str | int) for a in error.args
    ):
        return error
    return RuntimeError(f"Rank {dist.get_rank()} raised {type(error).__name__}: {error}")


def gather(**tensors: Tensor) -> dict[str, Tensor]:
    """Return every rank's copy of each tensor, as float64 [world size, ...], for the price of one collective.

    All ranks must pass the same names and shapes. All get the same bits, so what they decide from them is the same.
    """
    mine = torch.cat([tensor.detach().double().reshape(-1) for tensor in tensors.values()])
    rows = mine.new_empty(dist.get_world_size(), len(mine))
    dist.all_gather(list(rows), mine)
    columns = rows.split([tensor.numel() for tensor in tensors.values()], dim=1)
    return {name: part.reshape(len(rows), *tensors[name].shape) for name, part in zip(tensors, columns, strict=True)}


@dataclass(frozen=True)
class Moments:
    """The count, mean and variance of some samples, in float64. The three have the shape of one sample."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, samples: Tensor) -> Self:
        """Describe samples [N, ...]. N may be 0."""
        samples, count = samples.double(), max(len(samples), 1)
        mean = samples.sum(0) / count
        return cls(torch.full_like(mean, len(samples)), mean, (samples - mean).square().sum(0) / count)

    @classmethod
    def merge(cls, parts: Tensor) -> Self:
        """Describe the union of parts [P, 3, ...], each from `stacked`.

        The variance is that within the parts plus that between their means (Chan, Golub and LeVeque, 1979). Sums of
        squares would be shorter, but lose all their digits when the mean is large beside the spread.
        """
        counts, means, variances = parts.unbind(1)
        shares = counts / counts.sum(0).clamp(min=1)
        mean = (shares * means).sum(0)
        return cls(counts.sum(0), mean, (shares * (variances + (means - mean).square())).sum(0))

    def stacked(self) -> Tensor:
        """Return [3, ...], to `gather` and then `merge`."""
        return torch.stack([self.count, self.mean, self.variance])


def replicas_identical(module: nn.Module) -> bool:
    """Return True on every rank if the module's parameters agree on all ranks, bit for bit. Collective."""
    parameters = list(module.parameters())
    digest = hashlib.sha256()
    for parameter in parameters:
        digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    mine = torch.tensor(list(digest.digest()), device=parameters[0].device)
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return all(torch.equal(mine, theirs) for theirs in everyones)
