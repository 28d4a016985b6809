"""Capstone: make two ranks equal one. (bug hunt, hard, 60 minutes)

This is a whole PPO for CartPole, in float64. On one rank it is correct. On two ranks it has five
faults. Three of them make the job hang, abort or diverge. The other two are quiet: the verdict
is ok and the agent learns, but the weights are wrong.

Repair the faults, and change nothing about what one rank computes. The check runs `train` on two
ranks, and requires that

- after every update, both ranks have the same weights as a one-process run, to within 1e-9;
- each rank's `Collector` steps half of the environments;
- only rank 0 calls `report`, once for each update, with the numbers that one process would report.

The functions that come from course_lib have no faults, and none of them is a collective.

To experiment, call launch("../exercises/13_capstone.py:worker", 2, backend="gloo") in the lesson.
With 1 in place of 2, you get the results of one process.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

from course_lib.rl.advantages import gae
from course_lib.rl.envs import make_envs
from course_lib.rl.networks import make_policy, make_value
from course_lib.rl.rollout import Collector, log_prob_and_entropy
from course_lib.rl.update import clipped_loss

NUM_ENVS, STEPS, EPOCHS, MINIBATCHES = 8, 32, 6, 2
LR, GAMMA, GAE_LAMBDA, CLIP, MAX_GRAD_NORM, TARGET_KL = 2e-3, 0.98, 0.9, 0.2, 0.5, 0.01


def total(tensor):
    """Return the sum over all ranks. Every rank must call this."""
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor)
    return tensor


def average(tensor):
    """Return the mean over all ranks. Every rank must call this."""
    return total(tensor) / dist.get_world_size()


def make_collector(seed):
    """An environment's episodes depend only on the seed and its index, and not on the rank."""
    local_envs = NUM_ENVS // dist.get_world_size()
    first = dist.get_rank()
    indices = range(first, first + local_envs)
    return Collector(make_envs("CartPole-v1", local_envs, "sync"), seed, indices)


def make_networks(seed):
    torch.manual_seed(seed + dist.get_rank())
    policy = DDP(make_policy(inputs=4, actions=2).double())
    value = DDP(make_value(inputs=4).double())
    nn.init.normal_(value.module[-1].weight, std=0.01)  # so that the first values are near zero
    return policy, value


def normalise(advantages, valid):
    """Give the valid advantages a mean of 0 and a standard deviation of 1.

    Every rank must call this function.
    """
    samples = advantages[valid]
    mean = average(samples.mean())
    variance = average((samples - mean).square().mean())
    return (advantages - mean) / (variance.sqrt() + 1e-8)


def take_step(network, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    clip_grad_norm_(network.parameters(), MAX_GRAD_NORM)
    optimizer.step()


def learn(policy, value, optimizers, rollout, shuffler):
    """Learn from one rollout for EPOCHS epochs, or until the KL early stop.

    Every rank must call this function.
    """
    # counts[t] is the number of valid samples at time step t in the whole job, divided
    # by the world size. The loss divides by these counts.
    counts = average(rollout.valid.sum(1, dtype=torch.float64))
    with torch.no_grad():
        values = value.module(rollout.observations).squeeze(-1)
    advantages, returns = gae(rollout, values, GAMMA, GAE_LAMBDA)
    advantages = normalise(advantages, rollout.valid)

    for _ in range(EPOCHS):
        # Choose half of the time steps. The minibatch holds all samples of those steps.
        for times in torch.randperm(STEPS, generator=shuffler).chunk(MINIBATCHES):
            observations = rollout.observations[times]  # [time steps, environments, 4]
            # `shares` says how much each sample counts in the loss. An invalid sample
            # gets 0. A valid one gets world size / global count, as in lesson 05.
            shares = rollout.valid[times] / counts[times].sum()

            log_probs, _ = log_prob_and_entropy(policy(observations), rollout.actions[times])
            log_ratios = log_probs - rollout.log_probs[times]
            losses = clipped_loss(log_ratios, advantages[times], CLIP)
            take_step(policy, optimizers[0], (shares * losses).sum())

            errors = value(observations).squeeze(-1) - returns[times]
            take_step(value, optimizers[1], (shares * errors.square()).sum())

        kl = (shares * (log_ratios.exp() - 1 - log_ratios)).sum()  # last minibatch
        if kl > TARGET_KL:
            break


def episode_statistics(rollout):
    """Return the number of episodes that have just ended, and their mean return."""
    sums = torch.stack([rollout.ended.sum(), rollout.episode_returns.sum()])
    episodes, returns = total(sums).tolist()
    return int(episodes), returns / max(episodes, 1)


def train(updates, seed, report):
    """Yield the two networks after each update. Every rank must call this."""
    collector = make_collector(seed)
    policy, value = make_networks(seed)
    optimizers = [torch.optim.Adam(net.parameters(), lr=LR, eps=1e-5) for net in (policy, value)]
    # All ranks shuffle alike, so together they use the same samples as one process would.
    shuffler = torch.Generator().manual_seed(seed)

    for _ in range(updates):
        rollout = collector.collect(policy.module, STEPS)
        learn(policy, value, optimizers, rollout, shuffler)
        if dist.get_rank() == 0:
            report(*episode_statistics(rollout))
        yield policy, value


def print_report(episodes, mean_return):
    print(f"{episodes} episodes, return {mean_return:.1f}")


def worker(rank, world_size):
    """For your own experiments. Return the weights of both networks after each update."""
    history = []
    for networks in train(updates=4, seed=0, report=print_report):
        history.append([parameters_to_vector(net.parameters()).detach() for net in networks])
    return history


# As handed out: 12a65e6cc073
