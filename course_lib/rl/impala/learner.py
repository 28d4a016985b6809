"""The loop that every learner rank runs."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from course_lib.distributed.collectives import gather, raise_on_all_ranks
from course_lib.distributed.process import batch_scheduled_gloo_threads
from course_lib.rl.agent import Agent
from course_lib.rl.envs import make_envs, spaces_of
from course_lib.rl.folder import RunFolder
from course_lib.rl.impala.feed import Feed
from course_lib.rl.impala.settings import ImpalaSettings
from course_lib.rl.impala.vtrace import vtrace
from course_lib.rl.ppo import Trained
from course_lib.rl.progress import Progress, check_environments, summarise_rollout
from course_lib.rl.rollout import Collector, Rollout, log_prob_and_entropy

_SECONDS_BETWEEN_VOTES = 0.5  # while a queue is empty


def train_impala(
    settings: ImpalaSettings,
    out: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    *,
    stop: Callable[[], bool] = lambda: False,
) -> Trained:
    """Train with each rank of the current process group as a learner, which forks its own actors. Collective.

    Rank 0 writes metrics.csv and checkpoint.pt to `out`. The run ends early, with `Trained.stopped`, if `stop`
    returns True on any rank or an unbounded queue reaches its memory cap.
    """
    device = torch.device(device)
    with batch_scheduled_gloo_threads(), contextlib.ExitStack() as at_exit:
        at_exit.callback(torch.set_num_threads, threads := torch.get_num_threads())
        torch.set_num_threads(max(1, threads - settings.actors))  # threads that wait for a busy core are slow indeed
        agent, example = make_agent(settings, device)
        feed = Feed(settings, dist.get_rank(), example, agent.policy)
        at_exit.callback(feed.close)
        folder = RunFolder(Path(out), settings, agent)
        at_exit.callback(folder.close)
        folder.open()  # after the forks, which would inherit its lock
        progress, started, waited, done, stopped = Progress(), time.monotonic(), 0.0, False, False

        while not (done or stopped):
            asked = time.monotonic()
            versions, batch, samples = _next_batch(feed, device)
            waited += time.monotonic() - asked
            lags = [progress.update - version for version in versions]

            loss = learn(agent, batch, samples, settings, lr=settings.lr * (1 - progress.steps / settings.steps))
            feed.publish(progress.update + 1, agent.policy)

            meters = feed.meters() | {"learner_wait_seconds": waited}
            vote = stop() or feed.is_at_memory_cap or folder.failed
            parts = {name: loss.double().new_tensor(value) for name, value in (meters | {"stop": vote}).items()}
            everyone = gather(**summarise_rollout(batch), loss=loss, lags=loss.new_tensor(lags), **parts)
            progress.advance(everyone)
            check_environments(everyone, settings.env, batch.valid.shape[1] * dist.get_world_size(), progress.update)
            agent.check_finite(everyone["loss"], progress.update)
            done = progress.steps >= settings.steps or progress.has_reached(settings.stop_at_return)
            stopped = bool(everyone["stop"].any()) and not done

            metrics = progress.row(time.monotonic() - started)
            metrics |= {name: type(value)(everyone[name].sum()) for name, value in meters.items()}
            metrics |= {"lag_mean": everyone["lags"].mean().item(), "lag_max": int(everyone["lags"].max())}
            folder.write(metrics, progress.recent_returns, last=done or stopped)
        folder.finish()
        if feed.is_at_memory_cap:
            print(f"Stopped, because the unbounded queue has reached its cap of {settings.memory_cap_mb:g} MB.")
    return Trained(agent.policy, agent.value, metrics, progress.has_reached(settings.stop_at_return), stopped)


def make_agent(settings: ImpalaSettings, device: torch.device) -> tuple[Agent, Rollout]:
    """Return the agent, and a rollout on the CPU that has the shape of an actor's. Collective."""
    with contextlib.closing(raise_on_all_ranks(lambda: make_envs(settings.env, settings.envs_per_actor))) as envs:
        agent = Agent(spaces_of(envs), settings.seed, device, torch.float32)
        collector = Collector(envs, settings.seed, range(settings.envs_per_actor))
        return agent, collector.collect(agent.actor(), settings.rollout_steps).to(torch.device("cpu"))


def learn(agent: Agent, batch: Rollout, samples: float, settings: ImpalaSettings, lr: float) -> Tensor:
    """Take one step, and return this rank's part of the loss. `samples` counts all ranks' valid steps. Collective."""
    outputs, values = agent.ddp_model(batch.observations)
    log_probs, entropies = log_prob_and_entropy(outputs[:-1], batch.actions)
    log_ratios = log_probs - batch.log_probs if settings.vtrace else torch.zeros_like(log_probs)
    scaled = dataclasses.replace(batch, rewards=batch.rewards * settings.reward_scale)
    advantages, targets = vtrace(scaled, values, log_ratios, settings.gamma)
    losses = -log_probs * advantages + (values[:-1] - targets).square() - settings.entropy_coef * entropies
    loss: Tensor = (losses * batch.valid).sum() / max(samples, 1)
    agent.step(loss * dist.get_world_size(), lr, settings.max_grad_norm)  # DDP divides by the world size
    time.sleep(settings.learner_delay)
    return loss.detach()


def _next_batch(feed: Feed, device: torch.device) -> tuple[list[int], Rollout, float]:
    """Return once every rank holds a batch, with the valid steps of them all. Collective.

    A rank whose queue is empty still votes, so no collective waits for an actor, and a failure reaches everyone.
    """

    def raise_failure() -> None:
        if feed.failure:
            raise feed.failure

    taken = None
    while True:
        taken = taken or feed.take(_SECONDS_BETWEEN_VOTES)
        mine = [taken is None, feed.failure is not None, int(taken[1].valid.sum()) if taken else 0]
        hungry, failed, samples = gather(votes=torch.tensor(mine, device=device))["votes"].sum(0).tolist()
        if failed:
            raise_on_all_ranks(raise_failure)
        if taken and not hungry:
            return taken[0], taken[1].to(device), samples
