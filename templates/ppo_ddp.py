"""PPO with a policy and a value network, on any number of CPUs or GPUs. It needs only torch and gymnasium.

    python ppo_ddp.py --ranks 2 --env CartPole-v1 --out runs/cartpole
    torchrun --standalone --nproc-per-node 2 ppo_ddp.py --env my_module:MyEnv-v0 --out runs/mine

A comment that starts with "DDP, lesson NN" marks code that one process would not need, and names the lesson about it.
All ranks must call a function that is marked "Collective". In shapes, T is the steps of a rollout, E is the
environments of this rank, and B is the samples of a batch.
"""

import argparse
import contextlib
import ctypes
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.nn.parallel import DistributedDataParallel as DDP

COLUMNS = ("update", "steps", "return_mean", "validation_return", "kl", "epochs")

# 1. The networks and the environment. Replace them with your own.


def mlp(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(nn.Flatten(), *layers)


class Agent(nn.Module):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__()
        inputs, actions = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        self.policy = mlp(inputs, actions)  # [B, ...] -> [B, actions]: logits, or the means of Box actions
        self.value = mlp(inputs, 1)  # [B, ...] -> [B, 1]
        self.log_std = nn.Parameter(torch.zeros(actions)) if isinstance(env.action_space, gym.spaces.Box) else None

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy(observations), self.value(observations).squeeze(1)

    def distribution(self, outputs: Tensor, masks: Tensor) -> Distribution:
        if self.log_std is None:
            return Categorical(logits=outputs.masked_fill(~masks, -math.inf), validate_args=False)
        return Independent(Normal(outputs, self.log_std.exp(), validate_args=False), 1)

    def act(self, observations: Tensor, masks: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        """Sample actions with the noise of `Player.noise`. Without noise, return the most likely actions."""
        outputs: Tensor = self.policy(observations)
        if self.log_std is None:
            return (outputs + noise).masked_fill(~masks, -math.inf).argmax(1)
        return outputs + self.log_std.exp() * noise


def make_env(name: str) -> gym.Env[Any, Any]:
    env = gym.make(name)
    if isinstance(env.observation_space, gym.spaces.Box) and env.observation_space.shape:
        return env  # an image keeps its shape, for a network that needs it
    return gym.wrappers.FlattenObservation(env)


# 2. Playing. Each rank steps its own environments, and uses the networks without their DDP wrapper.


class Player:
    """One environment, its current observation and action mask, and its own random numbers."""

    def __init__(self, name: str, seed: list[int]) -> None:
        self.env, self.random = make_env(name), np.random.default_rng(seed)
        self.space: Any = self.env.action_space
        self.discrete = isinstance(self.space, gym.spaces.Discrete)
        self.all_legal = np.ones(gym.spaces.flatdim(self.space), bool)
        self.episode_return = 0.0
        self.observe(*self.env.reset(seed=int(self.random.integers(2**31))))

    def observe(self, observation: Any, info: dict[str, Any]) -> None:
        # Both are copied, because an environment may reuse its arrays.
        self.observation, self.mask = np.array(observation), np.array(info.get("action_mask", self.all_legal), bool)
        if "action_mask" in info and not self.mask.any():
            raise ValueError("`action_mask` allows no action, but the episode has not ended.")

    def noise(self) -> np.ndarray:
        """The largest of logits plus Gumbel noise is a sample from their softmax."""
        return self.random.gumbel(size=self.mask.size) if self.discrete else self.random.normal(size=self.mask.size)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, float]:
        """Return the next observation, the reward, terminated, ended and the return so far. Reset after an end."""
        space = self.space
        action = action + space.start if self.discrete else action.reshape(space.shape).clip(space.low, space.high)
        observation, reward, terminated, truncated, info = self.env.step(action.astype(space.dtype))
        ended, total = terminated or truncated, self.episode_return + float(reward)
        outcome = np.array(observation), float(reward), terminated, ended, total
        self.episode_return = 0.0 if ended else total
        self.observe(*(self.env.reset() if ended else (observation, info)))
        return outcome


def tensor(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return torch.as_tensor(np.array(values), dtype=dtype or torch.get_default_dtype(), device=device)


@torch.no_grad()
def collect(agent: Agent, players: list[Player], args: argparse.Namespace, device: torch.device) -> dict[str, Tensor]:
    """Play one rollout. Every tensor in the result starts with [T, E]."""
    agent.eval()
    steps = []
    for _ in range(args.rollout_steps):
        observations = tensor([player.observation for player in players], device)
        masks = tensor([player.mask for player in players], device, torch.bool)
        actions = agent.act(observations, masks, tensor([player.noise() for player in players], device))
        outcomes = [player.step(action) for player, action in zip(players, actions.cpu().numpy(), strict=True)]
        steps.append([observations, masks, actions, *(tensor(it, device) for it in zip(*outcomes, strict=True))])
    names = "observations", "masks", "actions", "next_observations", "rewards", "terminated", "ended", "returns"
    rollout = {name: torch.stack(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)}

    flat, shape = {name: column.flatten(0, 1) for name, column in rollout.items()}, rollout["rewards"].shape
    outputs, values = agent(flat["observations"])
    rollout["log_probs"] = agent.distribution(outputs, flat["masks"]).log_prob(flat["actions"]).view(shape)

    # Generalised advantage estimation (GAE). An episode that a time limit has cut short has ended but has not
    # terminated, so the value of its last observation still counts.
    next_values = agent.value(flat["next_observations"]).view(shape) * (1 - rollout["terminated"])
    advantages = rollout["rewards"] + args.gamma * next_values - values.view(shape)
    for t in reversed(range(args.rollout_steps - 1)):
        advantages[t] += args.gamma * args.gae_lambda * (1 - rollout["ended"][t]) * advantages[t + 1]
    del rollout["next_observations"]
    return rollout | {"advantages": advantages, "targets": advantages + values.view(shape)}


@torch.no_grad()
def validate(agent: Agent, args: argparse.Namespace, device: torch.device) -> float:
    """Return the mean return of the most likely actions, over the same episodes every time. Collective."""
    agent.eval()
    returns = torch.zeros(args.validation_episodes, device=device)
    # DDP, lesson 06: each rank plays its share. The shares may differ in size, so this loop has no collective.
    for episode in range(dist.get_rank(), args.validation_episodes, dist.get_world_size()):
        player = Player(args.env, [args.seed, 0, episode])
        for _ in range(args.validation_steps):
            action = agent.act(tensor([player.observation], device), tensor([player.mask], device, torch.bool))
            *_, ended, total = player.step(action.cpu().numpy()[0])
            if ended:
                break
        returns[episode] = total
        player.env.close()
    dist.all_reduce(returns)  # DDP, lesson 06: adds up the shares, so all ranks get every episode's return
    return returns.mean().item()


# 3. Learning. DDP averages the gradients and nothing else, so we pool every other statistic ourselves.


def gather(local: Tensor) -> Tensor:
    """Join every rank's [T, E] tensor into the [T, num_envs] tensor that one process would have. Collective."""
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, local)  # DDP, lesson 02: all ranks must pass the same shape
    return torch.cat(parts, 1)


def learn(
    ddp_agent: DDP, optimizer: torch.optim.Optimizer, rollout: dict[str, Tensor], args: argparse.Namespace, update: int
) -> tuple[float, int]:
    """Train on a rollout. Return the KL divergence in the last epoch, and the number of epochs. Collective."""
    agent = ddp_agent.train().module
    pooled = gather(rollout["advantages"])  # DDP, lesson 05: normalise by the statistics of all ranks
    rollout = rollout | {"advantages": (rollout["advantages"] - pooled.mean()) / (pooled.std(correction=0) + 1e-8)}
    # DDP, lesson 04: a minibatch is the same time steps on every rank. The ranks' parts are then equally large, so
    # the average of their mean losses is the mean loss of the whole minibatch.
    shuffler = np.random.default_rng([args.seed, update, args.num_envs])
    epochs = 0
    while epochs < args.epochs:
        kl = pooled.new_zeros(())
        for steps in shuffler.permutation(args.rollout_steps).reshape(args.minibatches, -1):
            batch = {name: column[torch.from_numpy(steps)].flatten(0, 1) for name, column in rollout.items()}
            outputs, values = ddp_agent(batch["observations"])  # DDP, lesson 04: a loss must go through the wrapper
            distribution = agent.distribution(outputs, batch["masks"])
            log_ratios = distribution.log_prob(batch["actions"]) - batch["log_probs"]
            ratios, advantages = log_ratios.exp(), batch["advantages"]
            policy_loss = -torch.minimum(ratios * advantages, ratios.clamp(1 - args.clip, 1 + args.clip) * advantages)
            value_loss = (values - batch["targets"]).square()
            loss = (policy_loss + value_loss - args.entropy_coef * distribution.entropy()).mean()
            optimizer.zero_grad()
            loss.backward()  # DDP, lesson 03: averages the gradients over the ranks
            for group in optimizer.param_groups:  # one by one, or the value's large gradient would shrink the policy's
                nn.utils.clip_grad_norm_(group["params"], args.max_grad_norm, error_if_nonfinite=True)
            optimizer.step()
            kl += (ratios - 1 - log_ratios).detach().mean() / args.minibatches
        epochs += 1
        dist.all_reduce(kl)  # DDP, lesson 05: all ranks must see the same KL, or one would leave this loop alone
        if (mean_kl := kl.item() / dist.get_world_size()) > args.target_kl:
            break
    return mean_kl, epochs


# 4. The training loop, and its files.


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write under another name and then rename, so that a crash leaves either the old file or the new one."""
    with open(partial := path.with_suffix(".partial"), "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}


def train(args: argparse.Namespace, device: torch.device, stop: ctypes.c_bool) -> None:
    """Train until the steps run out, or until `stop` is set on any rank. Collective."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    saved = load(args.out / "checkpoint.pt")  # DDP, lesson 12: every rank reads the same checkpoint
    update, steps = saved.get("update", 0), saved.get("steps", 0)
    recent, lines = saved.get("recent", []), saved.get("lines", [",".join(COLUMNS) + "\n"])
    # DDP, lesson 04: an environment's seed comes from its index in the whole job, so it is the same on any rank.
    indices = range(rank * args.num_envs // world_size, (rank + 1) * args.num_envs // world_size)
    players = [Player(args.env, [args.seed, update + 1, index]) for index in indices]

    torch.manual_seed(args.seed)
    torch.set_default_dtype(getattr(torch, args.dtype))
    agent = Agent(players[0].env).to(device)
    policy_parameters = [it for name, it in agent.named_parameters() if not name.startswith("value.")]
    optimizer = torch.optim.Adam([{"params": policy_parameters}, {"params": [*agent.value.parameters()]}], eps=1e-5)
    if saved:
        agent.load_state_dict(saved["agent"])
        optimizer.load_state_dict(saved["optimizer"])
    ddp_agent = DDP(agent)  # DDP, lesson 04: one wrapper holds both networks

    if rank == 0:  # DDP, lesson 12: only rank 0 prints and writes
        print(f"{world_size} ranks on {device.type} ({dist.get_backend()}), from step {steps:,}.", flush=True)
        best = load(args.out / "best.pt").get("validation_return", -math.inf)
        args.out.mkdir(parents=True, exist_ok=True)
        with replacing(args.out / "metrics.csv") as file:  # drops the rows that came after the checkpoint
            file.write("".join(lines).encode())

    stopping = False
    while steps < args.steps and not stopping:
        for group in optimizer.param_groups:
            group["lr"] = args.lr * (1 - steps / args.steps)  # DDP, lesson 05: a schedule counts all ranks' steps
        update, steps = update + 1, steps + args.num_envs * args.rollout_steps
        rollout = collect(agent, players, args, device)
        kl, epochs = learn(ddp_agent, optimizer, rollout, args, update)

        # DDP, lesson 05: the mean return is that of the last 100 episodes of all ranks.
        returns = gather(rollout["returns"].masked_fill(rollout["ended"] == 0, math.nan))
        recent = (recent + returns[~returns.isnan()].tolist())[-100:]
        return_mean = sum(recent) / len(recent) if recent else math.nan
        votes = torch.tensor([int(stop.value)], device=device)
        dist.all_reduce(votes)  # DDP, lesson 09: a signal may reach only one rank, but all must stop together
        stopping = votes.item() > 0
        due = (update % args.save_every == 0 or steps >= args.steps) and not stopping
        score = validate(agent, args, device) if due else math.nan  # DDP, lesson 06: all ranks validate

        if rank == 0:  # DDP, lesson 12: this block must not call a collective, because the other ranks skip it
            lines.append(f"{update},{steps},{return_mean:.6g},{score:.6g},{kl:.6g},{epochs}\n")
            with open(args.out / "metrics.csv", "a") as metrics:
                metrics.write(lines[-1])
            state = {"agent": agent.state_dict(), "flags": vars(args) | {"out": str(args.out)}, "steps": steps}
            if score > best:
                best = score
                with replacing(args.out / "best.pt") as file:
                    torch.save(state | {"validation_return": score}, file)
            if due or stopping:
                state |= {"optimizer": optimizer.state_dict(), "update": update, "recent": recent, "lines": lines}
                with replacing(args.out / "checkpoint.pt") as file:
                    torch.save(state, file)
            if (terminal := sys.stdout.isatty()) or due:  # a log file gets a line only now and then
                bar = f"[{'#' * min(30, 30 * steps // args.steps):<30}] {steps:,} steps, return {return_mean:<9.1f}"
                print(bar, end="\n" if due or stopping or not terminal else "\r", flush=True)

    if rank == 0:
        ending = f"Continue with `--out {args.out} --resume`." if steps < args.steps else f"Best validation: {best:g}."
        print(f"Saved {args.out / 'checkpoint.pt'} after {steps:,} steps. {ending}", flush=True)
    for player in players:
        player.env.close()


# 5. Starting and stopping the ranks.


def handle_signals(handler: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def worker(local_rank: int, args: argparse.Namespace, init_method: str, stop: ctypes.c_bool, parent: int) -> None:
    handle_signals(lambda *_: setattr(stop, "value", True))  # DDP, lesson 12: only sets a flag, which the ranks vote on
    threading.Thread(target=exit_with_parent, args=(parent,), daemon=True).start()  # in case the parent is killed

    # DDP, lesson 01: torchrun sets these variables. Under mp.spawn, all ranks are on this machine.
    rank, local_world_size = int(os.getenv("RANK", local_rank)), int(os.getenv("LOCAL_WORLD_SIZE", args.ranks))
    if args.ranks == local_world_size:  # DDP, lesson 01: ranks on one machine need only the loopback interface
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    if "OMP_NUM_THREADS" not in os.environ:  # DDP, lesson 02: otherwise each rank starts a thread for every core
        torch.set_num_threads(1)

    if torch.cuda.device_count() >= local_world_size:  # DDP, lesson 02: NCCL needs a GPU for each rank
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", init_method, rank=rank, world_size=args.ranks, device_id=device)
    else:  # DDP, lesson 02: gloo works on CPUs
        device = torch.device("cpu")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Adam opens GPU 0 on every rank
        dist.init_process_group("gloo", init_method, rank=rank, world_size=args.ranks)

    train(args, device, stop)
    handle_signals(signal.SIG_IGN)  # all is saved, so a late signal must not turn the exit into a failure
    dist.barrier()  # DDP, lesson 12: no rank leaves before rank 0 has saved
    dist.destroy_process_group()  # DDP, lesson 01: only after `train` has returned, so that the DDP wrapper is gone
    time.sleep(0.2)  # gloo's threads can abort the process if Python exits directly after a collective


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="PPO with DDP. Every size is a total over all ranks.")
    flags = [
        ("--ranks", int(os.getenv("WORLD_SIZE", 2)), "processes to start; leave it out under torchrun"),
        ("--env", "CartPole-v1", "a gymnasium id, or module:Id for one that your module registers"),
        ("--out", "runs/ppo", "the folder for metrics.csv, checkpoint.pt and best.pt"),
        ("--steps", 300_000, "environment steps, rounded up to whole updates"),
        ("--seed", 0, "decides the first weights, the episodes, the actions and the minibatches"),
        ("--num-envs", 24, "environments, shared out evenly among the ranks"),
        ("--rollout-steps", 64, "steps of each environment between two updates"),
        ("--minibatches", 2, "optimizer steps in each epoch"),
        ("--epochs", 8, "passes over each rollout"),
        ("--lr", 2e-3, "Adam's first learning rate, which falls linearly to zero"),
        ("--gamma", 0.98, "the discount"),
        ("--gae-lambda", 0.95, "GAE's trade between bias (0) and variance (1)"),
        ("--clip", 0.2, "how far the probability ratio may move from 1"),
        ("--entropy-coef", 0.0, "the weight of the entropy bonus"),
        ("--max-grad-norm", 0.5, "each network's gradient is clipped to this norm"),
        ("--target-kl", 0.02, "skip an update's remaining epochs once the KL divergence exceeds this"),
        ("--save-every", 20, "validate and save a checkpoint after this many updates"),
        ("--validation-episodes", 12, "episodes in each validation"),
        ("--validation-steps", 10_000, "cut a validation episode short after this many steps"),
    ]
    for flag, default, text in flags:
        parser.add_argument(flag, type=type(default), default=default, help=f"{text} (default: {default})")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32", help="the networks' precision")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out with its flags, or start it")

    args = parser.parse_args()
    out = Path(args.out)
    if not args.resume and any((out / name).exists() for name in ("metrics.csv", "checkpoint.pt", "best.pt")):
        sys.exit(f"`--out {out}` holds a run already. Add `--resume`, or name another folder.")
    if saved := load(out / "checkpoint.pt").get("flags"):
        parser.set_defaults(**saved | {"ranks": args.ranks})
        if (args := parser.parse_args()).env != saved["env"]:
            sys.exit(f"The run in `{out}` is on `{saved['env']}`, not `{args.env}`. Name another folder with `--out`.")
    args.out = out

    for flag, default, _ in flags:
        value = getattr(args, flag[2:].replace("-", "_"))
        lowest = 1 if isinstance(default, int) and flag != "--seed" else 0
        if not isinstance(value, str | Path) and not value >= lowest:
            sys.exit(f"`{flag}` must be {lowest} or more, not {value}.")
    if args.ranks != int(os.getenv("WORLD_SIZE", args.ranks)):
        sys.exit(f"`--ranks {args.ranks}` differs from WORLD_SIZE={os.environ['WORLD_SIZE']}. Leave out `--ranks`.")
    if args.num_envs % args.ranks:  # DDP, lesson 04: all ranks need the same number of environments
        enough = math.ceil(args.num_envs / args.ranks) * args.ranks
        sys.exit(f"`--num-envs {args.num_envs}` cannot be split evenly over {args.ranks} ranks. Use {enough}.")
    if args.rollout_steps % args.minibatches:
        sys.exit(f"`--minibatches {args.minibatches}` must divide `--rollout-steps {args.rollout_steps}`.")
    sys.path.append(os.getcwd())  # for the module of `--env module:Id`
    try:
        with make_env(args.env) as env:
            if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.Box):
                sys.exit(f"`{args.env}` has the actions {env.action_space}. Wrap it to take Discrete or Box actions.")
    except (gym.error.Error, ModuleNotFoundError) as error:
        sys.exit(f"Cannot make `--env {args.env}`: {error}")
    return args


def main() -> None:
    args = parse_args()
    stop: Any = mp.get_context("spawn").RawValue(ctypes.c_bool)  # a flag in memory that spawned ranks share
    if "LOCAL_RANK" in os.environ:  # DDP, lesson 01: torchrun has started the ranks already
        worker(int(os.environ["LOCAL_RANK"]), args, "env://", stop, os.getppid())
        return

    def request_stop(*_: object) -> None:
        stop.value = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends the job at once

    with tempfile.TemporaryDirectory() as folder:
        handle_signals(signal.SIG_IGN)  # the ranks inherit this, so a signal cannot kill them while they start
        # DDP, lesson 01: the ranks find each other through a file, so they need no free port.
        ranks = mp.spawn(worker, (args, f"file://{folder}/store", stop, os.getpid()), args.ranks, join=False)
        handle_signals(request_stop)
        while not ranks.join(grace_period=2):  # if a rank fails, this ends the others and raises its error
            pass


if __name__ == "__main__":  # DDP, lesson 01: mp.spawn imports this file again in every rank
    main()
