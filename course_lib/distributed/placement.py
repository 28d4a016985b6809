"""Which backend and which device a rank uses."""

import functools
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from course_lib.errors import UsageError

SHARED_NCCL = "DDP_COURSE_SHARED_NCCL"  # 1 lets ranks that share a GPU use NCCL


@dataclass(frozen=True)
class Placement:
    backend: str  # for init_process_group
    device: torch.device
    reason: str  # one line, the same on every rank

    @property
    def device_id(self) -> torch.device | None:
        """For init_process_group. With it, NCCL connects at once, and a barrier knows which GPU to use."""
        return self.device if self.backend == "nccl" else None


@dataclass
class _ThisRank:
    """What `place` has done in this process. The probe reads it too."""

    device: torch.device | None = None
    wanted_gpu: bool = False  # some call asked for neither the CPU nor gloo


this_rank = _ThisRank()


def choose_placement(
    local_rank: int,
    local_world_size: int,
    *,
    gpus: int,
    has_nccl: bool = True,
    device: str = "auto",
    backend: str = "auto",
    share_gpus: bool = False,
    shared_nccl: bool = False,
) -> Placement:
    """Decide for one of `local_world_size` ranks on a machine with `gpus` GPUs. Pure: it looks at no hardware.

    share_gpus: with fewer GPUs than ranks, share them over gloo instead of staying on the CPU.
    shared_nccl: with fewer GPUs than ranks, share them over NCCL. `place` reads this from DDP_COURSE_SHARED_NCCL.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"There is no device {device!r}. Use auto, cpu or cuda.")
    if backend not in ("auto", "gloo", "nccl"):
        raise UsageError(f"There is no backend {backend!r}. Use auto, gloo or nccl.")
    if not 0 <= local_rank < local_world_size:
        raise UsageError(f"Local rank {local_rank} is not one of {local_world_size} ranks on this machine.")
    if device == "cuda" and gpus == 0:
        raise UsageError("The device cuda was asked for, but torch sees no GPU. Use cpu or auto.")

    obstacle = _obstacle_to_nccl(local_world_size, gpus, has_nccl, device, shared_nccl)
    if backend == "nccl" and obstacle:
        switch = f", or set {SHARED_NCCL}=1" if has_nccl and device != "cpu" and gpus else ""
        raise UsageError(f"NCCL needs a GPU for each rank, but {obstacle}. Use gloo or auto{switch}.")
    gpu = torch.device("cuda", local_rank % max(gpus, 1))
    if backend != "gloo" and not obstacle:
        if gpus < local_world_size:
            return Placement("nccl", gpu, f"nccl on a shared GPU, because {SHARED_NCCL} is set")
        return Placement("nccl", gpu, "nccl, because each rank has a GPU of its own")
    why = "gloo was asked for" if backend == "gloo" else obstacle
    if device == "cuda" or (share_gpus and gpus > 0 and device == backend == "auto"):
        return Placement("gloo", gpu, f"gloo on the GPU, because {why}")
    return Placement("gloo", torch.device("cpu"), f"gloo on the CPU, because {why}")


def place(
    local_rank: int, local_world_size: int, *, device: str = "auto", backend: str = "auto", share_gpus: bool = False
) -> Placement:
    """Choose for this machine, and make a chosen GPU the current device. Call it before any collective."""
    gpus = usable_gpus() if device != "cpu" else 0
    placement = choose_placement(
        local_rank,
        local_world_size,
        gpus=gpus,
        has_nccl=dist.is_nccl_available(),
        device=device,
        backend=backend,
        share_gpus=share_gpus,
        shared_nccl=shared_nccl_is_on(),
    )
    if placement.backend == "nccl" and gpus < local_world_size:
        _pose_as_separate_host(local_rank)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)
    elif torch.backends.cuda.is_built():
        _keep_optimizers_off_the_gpu()
    this_rank.device = placement.device
    this_rank.wanted_gpu |= device != "cpu" and backend != "gloo"
    return placement


def rank_device() -> torch.device:
    """Return the device for this rank's tensors: the one that `launch`, `place` or `join` chose. Not a collective.

    If none of them has run, it is the CPU, or the current GPU in a process group that takes only GPU tensors.
    """
    return this_rank.device or device_for_small_messages()


def device_for_small_messages() -> torch.device:
    """Return the CPU if the default group takes CPU tensors, which spares a wait for the GPU, and else that GPU."""
    if dist.is_initialized() and "cpu:" not in dist.get_backend_config():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def default_world_size() -> int:
    """Return the number of GPUs, but at least 2. The variable DDP_COURSE_WORLD_SIZE overrides it."""
    asked = os.environ.get("DDP_COURSE_WORLD_SIZE")
    if not asked:
        return max(2, usable_gpus())
    if not asked.isdecimal() or int(asked) < 1:
        raise UsageError(f"DDP_COURSE_WORLD_SIZE must be a whole number of ranks, 1 or more, not {asked!r}.")
    return int(asked)


def usable_gpus() -> int:
    """Count GPUs. `device_count` alone also counts those behind a driver that is too old for this torch."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def shared_nccl_is_on() -> bool:
    value = os.environ.get(SHARED_NCCL, "")
    if value not in ("", "0", "1"):
        raise UsageError(f"{SHARED_NCCL} must be 1 or 0, not {value!r}.")
    return value == "1"


def _obstacle_to_nccl(ranks: int, gpus: int, has_nccl: bool, device: str, shared_nccl: bool) -> str | None:
    if device == "cpu":
        return "the CPU was asked for"
    if gpus == 0:
        return "torch sees no GPU"
    if gpus < ranks and not shared_nccl:
        return f"there {'is only 1 GPU' if gpus == 1 else f'are only {gpus} GPUs'} for {ranks} ranks"
    return None if has_nccl else "this build of torch has no NCCL"


def _pose_as_separate_host(local_rank: int) -> None:
    """NCCL refuses two ranks on one GPU of one host. Ranks that name different hosts pass, and talk over loopback."""
    os.environ.update(
        NCCL_HOSTID=f"ddp-course-rank-{local_rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
    )


@functools.cache
def _keep_optimizers_off_the_gpu() -> None:
    """Before each step, even of CPU weights, Adam asks whether a CUDA graph is being captured. Asking opens GPU 0.

    A process that has not opened a GPU captures nothing, so there the question can be skipped. Hiding the GPUs would
    also work, but would take them from an environment or a worker that uses one on purpose.
    """
    name = "_accelerator_graph_capture_health_check"
    if ask := getattr(torch.optim.Optimizer, name, None):

        def ask_if_open(optimizer: torch.optim.Optimizer) -> None:
            if torch.compiler.is_compiling() or torch.cuda.is_initialized():
                ask(optimizer)

        setattr(torch.optim.Optimizer, name, ask_if_open)
