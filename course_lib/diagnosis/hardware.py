"""Where a job really ran, by what its ranks did and not by what they were offered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from course_lib.diagnosis.crashes import Record

RanOn = Literal["NCCL", "GPUs over gloo", "the CPU"]


@dataclass(frozen=True)
class Hardware:
    ran_on: RanOn = "the CPU"
    meant_for_gpus: bool = False  # a rank made an NCCL group, or was placed without asking for the CPU or gloo


def hardware_of(records: Sequence[Record]) -> Hardware | None:
    """A job ran on GPUs if every rank held a tensor on one, and on NCCL if each also made a group with that backend."""
    ranks = {record["pid"] for record in records if record["event"] == "rank"}
    with_nccl = {record["pid"] for record in records if record["event"] == "nccl"}
    ends = {record["pid"]: record for record in records if record["event"] == "gpu"}
    if not ranks or ranks - ends.keys():
        return None
    meant = bool(with_nccl) or any(end["wanted"] for end in ends.values())
    if not all(end["used"] for end in ends.values()):
        return Hardware("the CPU", meant)
    return Hardware("NCCL" if with_nccl == ranks else "GPUs over gloo", meant)
