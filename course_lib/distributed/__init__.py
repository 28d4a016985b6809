"""Plain helpers for use around and inside a rank. They know nothing of notebooks or the runner."""

from course_lib.distributed.collectives import any_rank, replicas_identical
from course_lib.distributed.identity import Identity, identify
from course_lib.distributed.joining import join, local_rendezvous
from course_lib.distributed.placement import Placement, choose_placement, default_world_size, place, rank_device
from course_lib.distributed.process import stop_signals

__all__ = [
    "Identity",
    "Placement",
    "any_rank",
    "choose_placement",
    "default_world_size",
    "identify",
    "join",
    "local_rendezvous",
    "place",
    "rank_device",
    "replicas_identical",
    "stop_signals",
]
