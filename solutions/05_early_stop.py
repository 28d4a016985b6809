"""One helper, two faults. (bug hunt, hard, 15 minutes)

`update` trains for up to `epochs` epochs. It stops early when the KL is above `target_kl`, and it
returns the number of epochs that it ran. It is right in one process. On two ranks it learns other
weights, and sometimes it hangs.

Repair it, so that the weights and the number of epochs equal those of one process that has all the
samples. The ranks have different numbers of valid samples. One rank may have none, but there is
always a valid sample on some rank.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP

from course_lib.rl.update import clipped_loss


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    # solution:
    # Why this is right: this is `global_loss` from fault 2. Every rank divides by the global
    # count and multiplies by the world size, so the average of the ranks' results is the
    # global mean. For the loss, DDP does that averaging. For the KL, `update` does it below.
    count = valid.sum()
    dist.all_reduce(count)
    return values[valid].sum() / count * dist.get_world_size()
    # starter:
    # return values[valid].sum() / valid.sum()
    # end


def update(
    policy: DDP,
    optimizer: torch.optim.Optimizer,
    batch: dict[str, Tensor],
    epochs: int,
    target_kl: float,
) -> int:
    """Train on this rank's N samples, and return the number of epochs that were run.

    `batch` has "observations" [N, inputs], and "actions", "log_probs", "advantages" and the boolean
    mask "valid", each [N].
    """

    def log_ratios(network: nn.Module) -> Tensor:
        logits = network(batch["observations"])
        log_probs = -cross_entropy(logits, batch["actions"], reduction="none")
        return log_probs - batch["log_probs"]

    for epoch in range(1, epochs + 1):
        optimizer.zero_grad()
        losses = clipped_loss(log_ratios(policy), batch["advantages"], clip=0.2)
        masked_mean(losses, batch["valid"]).backward()
        optimizer.step()

        with torch.no_grad():
            log_ratio = log_ratios(policy.module)
        kl = masked_mean(log_ratio.exp() - 1 - log_ratio, batch["valid"])
        # solution:
        dist.all_reduce(kl)
        kl /= dist.get_world_size()
        # end
        if kl > target_kl:
            return epoch
    return epochs
