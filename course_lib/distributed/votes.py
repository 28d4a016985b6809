"""Decisions that every rank reaches together, so that none leaves a loop alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from course_lib.distributed.placement import device_for_small_messages

T = TypeVar("T")


def any_rank(flag: bool, device: torch.device | str | None = None) -> bool:
    """Return True on every rank if `flag` is True on any. Collective. The default device suits the backend."""
    vote = torch.tensor(int(flag), device=device_for_small_messages() if device is None else device)
    dist.all_reduce(vote, op=dist.ReduceOp.MAX)
    return bool(vote)


def together(work: Callable[[], T]) -> T:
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
