"""Project: make a whole trainer distributed. (write, hard, 90 minutes)

This is a working PPO trainer for CartPole, in one process. Change it so that the command

    python 13_project.py RANKS FOLDER ITERATIONS

trains one agent on RANKS ranks. The check uses two ranks, and tests six milestones in this order:

1. The ranks start. They join one process group, and then each calls `train`. The start-up code
   is in this file. It gives each rank a GPU if there are GPUs.
2. The ranks collect different data. Each rank has an equal share of the NUM_ENVS environments,
   its own environment seeds and its own random actions.
3. The replicas of both networks stay equal.
4. An update equals the update that one process would make from the samples of all ranks.
5. No rank hangs: not at the KL early stop, not in validation and not in logging. The ranks stop
   an update after the same epoch as one process would.
6. Only rank 0 writes files. The log describes the whole job, and the checkpoint loads into a
   plain `Network`.

Keep the names of the settings, `Network`, `collect`, `update` and `train`, and leave each function
its job. Keep what `collect` returns, and the format of the two files. You may add functions and
parameters. `train` may gain only two parameters, named `rank` and `world_size`.
"""

# solution:
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel as DDP

# starter:
# import sys
# from pathlib import Path
#
# import gymnasium as gym
# import numpy as np
# import torch
# from torch import nn
# from torch.distributions import Categorical
#
# end
NUM_ENVS, STEPS = 24, 64  # one rollout has 24 * 64 = 1,536 samples
EPOCHS, MINIBATCHES, LEARNING_RATE = 8, 2, 1e-3
GAMMA, GAE_LAMBDA, CLIP, TARGET_KL = 0.98, 0.95, 0.2, 0.01
VALIDATE_EVERY, VALIDATION_EPISODES = 10, 5
SEED = 0


class Network(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.register_buffer("scale", torch.tensor([2.4, 2.0, 0.2, 2.0]))  # typical observations
        self.layers = nn.Sequential(
            nn.Linear(4, 64),
            nn.Tanh(),
            nn.Linear(64, 64),
            nn.Tanh(),
            nn.Linear(64, outputs),
        )

    def forward(self, observations):
        return self.layers(observations / self.scale)


# solution:
def sum_over_ranks(tensor):
    """Return the sum of `tensor` over all ranks. Every rank must call this."""
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor)
    return tensor


def mean_over_ranks(tensor):
    """Return the mean of `tensor` over all ranks. Every rank must call this."""
    return sum_over_ranks(tensor) / dist.get_world_size()


# end
@torch.no_grad()
def collect(envs, observation, running_scores, policy, value, device):
    """Return a flat batch, the newest observation, and the scores of the episodes that ended."""
    rows, scores = [], []
    for _ in range(STEPS):
        inputs = torch.as_tensor(observation, device=device)
        distribution = Categorical(logits=policy(inputs))
        action = distribution.sample()
        observation, reward, terminated, truncated, _ = envs.step(action.cpu().numpy())
        ended = terminated | truncated  # to keep this short, a time limit counts as an end
        running_scores += reward
        scores += running_scores[ended].tolist()
        running_scores[ended] = 0
        outcome = torch.tensor(np.stack([reward, ended]), dtype=torch.float32, device=device)
        rows.append((inputs, action, distribution.log_prob(action), *outcome))
    observations, actions, log_probs, rewards, ends = map(torch.stack, zip(*rows, strict=True))

    newest = torch.as_tensor(observation, device=device)
    values = value(torch.cat([observations, newest[None]])).squeeze(-1)
    advantages, advantage = torch.zeros_like(rewards), 0
    for t in reversed(range(STEPS)):  # GAE
        discount = GAMMA * (1 - ends[t])
        error = rewards[t] + discount * values[t + 1] - values[t]
        advantages[t] = advantage = error + discount * GAE_LAMBDA * advantage

    batch = {
        "observations": observations.flatten(0, 1),
        "actions": actions.flatten(),
        "old_log_probs": log_probs.flatten(),
        "advantages": advantages.flatten(),
        "returns": (advantages + values[:-1]).flatten(),
    }
    return batch, observation, scores


def update(policy, value, optimizer, batch):
    """Learn from one batch for EPOCHS epochs, or until the policy has changed too much."""
    advantages = batch["advantages"]
    # solution:
    # Why this is right (milestone 4): one process would use the mean and the standard
    # deviation of all samples. Every rank has the same number of samples, so the mean of
    # the ranks' means is the mean of all samples. For the same reason, the losses below
    # can keep their `.mean()`.
    mean = mean_over_ranks(advantages.mean())
    std = mean_over_ranks((advantages - mean).square().mean()).sqrt()
    advantages = (advantages - mean) / (std + 1e-8)
    # starter:
    # advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    # end

    for _ in range(EPOCHS):
        for indices in torch.randperm(len(advantages)).chunk(MINIBATCHES):
            observations, actions = batch["observations"][indices], batch["actions"][indices]
            log_probs = Categorical(logits=policy(observations)).log_prob(actions)
            log_ratio = log_probs - batch["old_log_probs"][indices]
            ratio = log_ratio.exp()
            unclipped = ratio * advantages[indices]
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[indices]
            policy_loss = -torch.min(unclipped, clipped).mean()
            errors = value(observations).squeeze(-1) - batch["returns"][indices]
            value_loss = errors.square().mean()

            optimizer.zero_grad()
            (policy_loss + value_loss).backward()
            optimizer.step()

        kl = (ratio - 1 - log_ratio).mean()  # how far the policy has moved since the rollout
        # solution:
        # Why this is right (milestone 5): all ranks test the same number, so all leave
        # together.
        if mean_over_ranks(kl) > TARGET_KL:
            break
        # starter:
        # if kl > TARGET_KL:
        #     break
        # end


@torch.no_grad()
def validate(policy, device):
    """Return the mean score of a few fixed episodes, always taking the most likely action."""
    env, total = gym.make("CartPole-v1"), 0.0
    for episode in range(VALIDATION_EPISODES):
        observation, ended = env.reset(seed=10_000 + episode)[0], False
        while not ended:
            action = policy(torch.as_tensor(observation, device=device)).argmax().item()
            observation, reward, terminated, truncated, _ = env.step(action)
            total, ended = total + reward, terminated or truncated
    return total / VALIDATION_EPISODES


# solution:
def train(rank, world_size, device, folder, iterations):
    if NUM_ENVS % world_size:
        raise ValueError(f"{NUM_ENVS} environments cannot be split evenly over {world_size} ranks.")
    # Why this is right (milestone 2): `reset(seed=0)` gives 12 environments the seeds
    # 0 to 11, so the next rank must start at 12. The seed of torch decides the random
    # actions, and must differ too.
    local_envs = NUM_ENVS // world_size
    torch.manual_seed(SEED + rank)
    restart = {"autoreset_mode": "SameStep"}  # an episode that ends is restarted at once
    envs = gym.make_vec("CartPole-v1", local_envs, "sync", vector_kwargs=restart)
    observation, _ = envs.reset(seed=SEED + rank * local_envs)
    running_scores = np.zeros(envs.num_envs)

    # Why this is right (milestone 3): each wrapper copies rank 0's weights now, and
    # averages the gradients later. Only `update` gets the wrappers. All other code uses
    # the plain networks.
    policy, value = Network(outputs=2).to(device), Network(outputs=1).to(device)
    ddp_policy, ddp_value = DDP(policy), DDP(value)
    optimizer = torch.optim.Adam([*policy.parameters(), *value.parameters()], LEARNING_RATE)
    if rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.csv").write_text("steps,train_score,validation_score\n")

    for iteration in range(1, iterations + 1):
        rollout = collect(envs, observation, running_scores, policy, value, device)
        batch, observation, scores = rollout
        update(ddp_policy, ddp_value, optimizer, batch)

        # Why this is right (milestones 5 and 6): the ranks finish different numbers of
        # episodes, so they add up sums and counts. Every rank calls the all-reduce,
        # outside `if rank == 0`.
        sums = torch.tensor([sum(scores), len(scores)], dtype=torch.float32)
        total, count = sum_over_ranks(sums.to(device)).tolist()
        train_score = total / count if count else np.nan
        if rank == 0:
            validation_score = np.nan
            if iteration % VALIDATE_EVERY == 0:
                # Use policy here. A call to ddp_policy would wait for the other ranks.
                validation_score = validate(policy, device)
                print(f"iteration {iteration}: validation score ≈ {validation_score:.0f}")
            with open(folder / "log.csv", "a") as log:
                steps = iteration * NUM_ENVS * STEPS
                print(steps, train_score, validation_score, sep=",", file=log)

    if rank == 0:
        weights = {"policy": policy.state_dict(), "value": value.state_dict()}
        torch.save(weights, folder / "checkpoint.pt")


# Why this is right (milestone 1): these three functions are lesson 01's ddp_setup.py.
def set_defaults(on_one_machine):
    torch.set_num_threads(1)  # without this, every rank starts one thread for each core
    if on_one_machine:
        # Tell gloo and NCCL to use the loopback interface, the machine's connection to itself.
        # Then other machines cannot reach gloo or NCCL. This does not protect a TCP store.
        name = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def run_rank(local_rank, local_world_size, init_method, train):
    # 1. Find the rank and the world size.
    if init_method == "env://":  # torchrun has set RANK and WORLD_SIZE
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:  # mp.spawn has started all ranks on this one node
        rank, world_size = local_rank, local_world_size
    set_defaults(on_one_machine=world_size == local_world_size)

    # 2. Choose the device.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus == 0:
        device = torch.device("cpu")
    else:
        device = torch.device("cuda", local_rank % gpus)  # with one GPU, every rank gets cuda:0
        torch.cuda.set_device(device)

    # 3. Choose the backend, and join the process group.
    if gpus >= local_world_size:  # NCCL needs one GPU for each rank
        dist.init_process_group(
            "nccl",
            init_method,
            rank=rank,
            world_size=world_size,
            device_id=device,
        )
    else:
        dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)

    # 4. Train, and close the process group.
    train(rank, world_size, device)
    dist.destroy_process_group()
    time.sleep(0.2)  # without a pause, gloo sometimes crashes as the process exits


def start(train, ranks):
    """Call train(rank, world_size, device) on every rank."""
    if "LOCAL_RANK" in os.environ:  # torchrun has started the ranks already
        local_rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        run_rank(local_rank, ranks, "env://", train)
    else:
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(run_rank, args=(ranks, f"file://{folder}/store", train), nprocs=ranks)


if __name__ == "__main__":
    ranks, folder, iterations = int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    start(partial(train, folder=folder, iterations=iterations), ranks)
# starter:
# def train(device, folder, iterations):
#     torch.manual_seed(SEED)
#     restart = {"autoreset_mode": "SameStep"}  # an episode that ends is restarted at once
#     envs = gym.make_vec("CartPole-v1", NUM_ENVS, "sync", vector_kwargs=restart)
#     observation, _ = envs.reset(seed=SEED)
#     running_scores = np.zeros(envs.num_envs)
#
#     policy, value = Network(outputs=2).to(device), Network(outputs=1).to(device)
#     optimizer = torch.optim.Adam([*policy.parameters(), *value.parameters()], LEARNING_RATE)
#     folder.mkdir(parents=True, exist_ok=True)
#     (folder / "log.csv").write_text("steps,train_score,validation_score\n")
#
#     for iteration in range(1, iterations + 1):
#         rollout = collect(envs, observation, running_scores, policy, value, device)
#         batch, observation, scores = rollout
#         update(policy, value, optimizer, batch)
#
#         train_score = np.mean(scores) if scores else np.nan
#         validation_score = np.nan
#         if iteration % VALIDATE_EVERY == 0:
#             validation_score = validate(policy, device)
#             print(f"iteration {iteration}: validation score ≈ {validation_score:.0f}")
#         with open(folder / "log.csv", "a") as log:
#             steps = iteration * NUM_ENVS * STEPS
#             print(steps, train_score, validation_score, sep=",", file=log)
#
#     weights = {"policy": policy.state_dict(), "value": value.state_dict()}
#     torch.save(weights, folder / "checkpoint.pt")
#
#
# if __name__ == "__main__":
#     ranks, folder, iterations = int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
#     torch.set_num_threads(1)  # the networks are too small to gain from more
#     device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
#     train(device, folder, iterations)  # one process, so `ranks` is not used yet
# end
