"""The training loop that every rank runs."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function

from course_lib.distributed.collectives import gather, raise_on_all_ranks
from course_lib.distributed.preemption import Preemption
from course_lib.distributed.process import batch_scheduled_gloo_threads
from course_lib.rl.agent import Agent
from course_lib.rl.envs import make_envs, spaces_of
from course_lib.rl.evaluation import evaluate
from course_lib.rl.folder import RunFolder
from course_lib.rl.progress import Progress, check_environments, summarise_rollout
from course_lib.rl.rollout import Collector
from course_lib.rl.settings import Settings
from course_lib.rl.update import LOSSES, ppo_update

# Every validation plays the same episodes, so that policies can be compared. `ddp-course evaluate` plays others.
VALIDATION_EPISODES, VALIDATION_SEED = 20, 1_000_000
VALIDATION_STEP_LIMIT = 10_000  # without one, a policy that takes its likeliest action may walk in a circle forever


@dataclass(frozen=True)
class Trained:
    policy: nn.Module  # this rank's replica, without its wrapper, and behind the observation normaliser if there is one
    value: nn.Module
    metrics: dict[str, float]  # the last row of metrics.csv
    reached_return: bool  # whether `stop_at_return` ended the run
    stopped: bool = False  # whether `stop` ended it, with steps still to go


def train(
    settings: Settings,
    out: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    *,
    resume: bool = False,
    stop: Callable[[], bool] = lambda: False,
    checkpoint_seconds: float = 10,
) -> Trained:
    """Train with PPO in the current process group. Rank 0 writes metrics.csv and checkpoint.pt to `out`. Collective.

    resume: continue from the checkpoint in `out`, if there is one. The episodes that were under way start anew.
    stop: asked once for each update. If it returns True on any rank, the run is saved and all ranks return.
    """
    device, local_envs = torch.device(device), settings.local_envs(dist.get_rank(), dist.get_world_size())
    with batch_scheduled_gloo_threads(), contextlib.ExitStack() as at_exit:
        envs = raise_on_all_ranks(lambda: make_envs(settings.env, len(local_envs), settings.vectorization))
        at_exit.callback(envs.close)
        agent = Agent(spaces_of(envs), settings.seed, device, getattr(torch, settings.dtype), settings.normalize)
        folder = RunFolder(Path(out), settings, agent, checkpoint_seconds)
        at_exit.callback(folder.close)
        progress, metrics = Progress(), {"seconds": 0.0}
        if saved := folder.open(resume):
            agent.load_state_dict(saved)
            progress, metrics = Progress.of(saved), saved["metrics"]
        collector = Collector(envs, _episode_seed(settings.seed, progress.update), local_envs)
        preemption = Preemption(settings.preempt, settings.rollout_steps) if settings.preempt else None
        started, stopped = time.monotonic() - metrics["seconds"], False

        while not (stopped or _is_done(progress, settings)):
            steps_before = progress.steps
            with record_function("collect"):
                cut_short = preemption.is_due if preemption else None
                rollout = collector.collect(agent.actor(), settings.rollout_steps, cut_short).to(device)
                if preemption:
                    preemption.finish()

            with record_function("learn"):
                lr = settings.lr * (1 - progress.steps / settings.total_steps)  # by the steps of all ranks
                losses, epochs = ppo_update(agent, rollout, settings, progress.update + 1, lr)

            with record_function("report"):  # episodes, losses and the vote to stop share one collective
                vote = losses.new_tensor(stop() or folder.failed)
                everyone = gather(**summarise_rollout(rollout), losses=losses, stop=vote)
                progress.advance(everyone)
                losses, stopped = everyone["losses"].sum(0), bool(everyone["stop"].any())
                check_environments(everyone, settings.env, settings.num_envs, progress.update)
                agent.check_finite(losses, progress.update)
                metrics = progress.row(time.monotonic() - started)
                metrics |= dict(zip(LOSSES, losses.tolist(), strict=True), epochs=epochs, lr=lr)
                if not stopped and _is_validation_due(steps_before, progress, settings):  # alike on all ranks
                    folder.write_evaluation(metrics, progress.recent_returns, _validate(agent, settings.env))
                folder.write(metrics, progress.recent_returns, last=stopped or _is_done(progress, settings))
        folder.finish()

    policy, value = map(agent.normalisers.in_front_of, (agent.policy, agent.value))
    reached = progress.has_reached(settings.stop_at_return)
    return Trained(policy, value, metrics, reached, stopped=not _is_done(progress, settings))


def _is_done(progress: Progress, settings: Settings) -> bool:
    return progress.steps >= settings.total_steps or progress.has_reached(settings.stop_at_return)


def _is_validation_due(steps_before: int, progress: Progress, settings: Settings) -> bool:
    every = settings.evaluate_every
    return every is not None and (progress.steps // every > steps_before // every or _is_done(progress, settings))


def _validate(agent: Agent, env: str) -> float:
    """Every rank plays a share of the episodes, so none waits in a collective while another validates. Collective."""
    policy = agent.normalisers.in_front_of(agent.policy)  # the bare network: the wrapper's forward may communicate
    returns = evaluate(policy, env, VALIDATION_EPISODES, VALIDATION_SEED, step_limit=VALIDATION_STEP_LIMIT)
    return statistics.fmean(returns)


def _episode_seed(seed: int, updates_done: int) -> int:
    """A resumed run must not play its first episodes again."""
    return int(np.random.default_rng([seed, updates_done]).integers(2**63)) if updates_done else seed
