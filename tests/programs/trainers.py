"""Workers that run the trainer, and environments that try it."""

import copy
import dataclasses
import itertools
import math
import os
import signal
import threading
import time

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from gymnasium.envs.classic_control import CartPoleEnv

from course_lib.distributed import place, stop_signals
from course_lib.rl.ppo import train


def weights(rank, world_size, settings, out, device="cpu", default_device="cpu"):
    torch.set_num_threads(1)
    placement = place(rank, world_size, device=device)
    torch.set_default_device(default_device)
    trained = train(settings, out, placement.device)
    return torch.nn.utils.parameters_to_vector([*trained.policy.parameters(), *trained.value.parameters()]).detach()


def signalled(rank, world_size, settings, out, number):
    """Rank 1 alone gets the signal, during its third update."""
    updates = itertools.count(1)
    with stop_signals() as received:

        def stop():
            if next(updates) == 3 and rank == 1:
                signal.raise_signal(number)
            return received()

        trained = train(settings, out, stop=stop, checkpoint_seconds=1000)
    return trained.stopped, trained.metrics["update"]


def killed(rank, world_size, settings, out, victim, delay, during_a_save):
    def kill():
        time.sleep(delay)
        while during_a_save and not (out / "checkpoint.pt.partial").exists():
            time.sleep(0)
        os.kill(os.getpid(), signal.SIGKILL)

    killer = threading.Thread(target=kill, daemon=True)

    def arm():
        if rank == victim and killer.ident is None:
            killer.start()
        return False

    train(settings, out, resume=True, stop=arm, checkpoint_seconds=0)


def resumed(rank, world_size, settings, out, updates=None):
    """Continue a run, for `updates` updates if given."""
    torch.set_num_threads(1)
    done = itertools.count(1)
    return train(settings, out, resume=True, stop=lambda: next(done) == updates).metrics


def with_rank_as_seed(rank, world_size, settings, out):
    train(dataclasses.replace(settings, seed=rank), out)


def preempted_twice(rank, world_size, settings, out):
    return [train(settings, out / name).metrics for name in ("first", "second")]


class Spoiling(CartPoleEnv):
    """On the last rank, and only after its 100th step, it spoils its reward or its observation."""

    steps = 0

    def __init__(self, what="reward"):
        super().__init__()
        self.what = what

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if self.steps >= 100 and dist.get_rank() == dist.get_world_size() - 1:
            observation, reward = (observation, math.nan) if self.what == "reward" else (observation * math.inf, reward)
        return observation, reward, *rest


class Straggling(CartPoleEnv):
    def step(self, action):
        time.sleep(0.02 * dist.get_rank())
        return super().step(action)


class Matching(gym.Env):
    """One step: it pays 1 for the action that the observation names. Every space that it uses is an odd one."""

    def __init__(self, shape=None, dtype=np.uint8, continuous=False):
        self.observation_space = gym.spaces.Box(0, 255, shape, dtype) if shape else gym.spaces.Discrete(2, start=7)
        self.action_space = gym.spaces.Box(-1, 1, (2, 1)) if continuous else gym.spaces.Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted, space = int(self.np_random.integers(2)), self.observation_space
        brightness = (255 if space.dtype == np.uint8 else 1) * self.wanted
        self.observation = np.full(space.shape, brightness, space.dtype) if space.shape else 7 + self.wanted
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        chosen = action.sum() > 0 if self.action_space.shape else action + 1
        return copy.copy(self.observation), float(chosen == self.wanted), True, False, {}


class Nested(Matching):
    """The same task, with the observation deep inside a Dict."""

    def __init__(self):
        super().__init__()
        inner = gym.spaces.Tuple([gym.spaces.Box(0, 1, (2,)), self.observation_space])
        self.inner, self.observation_space = Matching(), gym.spaces.Dict(noise=gym.spaces.MultiBinary(3), inner=inner)

    def nest(self, state):
        return {"noise": np.ones(3, np.int8), "inner": (np.zeros(2, np.float32), state)}

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return self.nest(self.inner.reset(seed=seed)[0]), {}

    def step(self, action):
        state, *rest = self.inner.step(action)
        return self.nest(state), *rest


class Lottery(Matching):
    """The reward is random, whatever the action."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.np_random.normal(), *rest


class Wordy(Matching):
    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Sequence(gym.spaces.Discrete(2))


class Hanging(CartPoleEnv):
    """On rank 1 its 200th step never ends."""

    steps = 0

    def step(self, action):
        self.steps += 1
        while self.steps >= 200 and dist.get_rank() == 1:
            time.sleep(60)  # for ever
        return super().step(action)


MATCHING = {
    "States": {},
    "Bytes": {"shape": (3,), "dtype": np.int16},
    "Matrix": {"shape": (2, 3), "dtype": np.float32, "continuous": True},
    "Grey": {"shape": (9, 7)},
    "ChannelsFirst": {"shape": (2, 9, 7), "dtype": np.float32},
    "ChannelsLast": {"shape": (5, 5, 3), "continuous": True},
}
for name, options in MATCHING.items():
    gym.register(f"{name}-v0", entry_point=Matching, kwargs=options)
gym.register("Spoiling-v0", entry_point=Spoiling)
gym.register("SpoilingObservation-v0", entry_point=Spoiling, kwargs={"what": "observation"})
gym.register("Straggling-v0", entry_point=Straggling)
for env in (Nested, Lottery, Wordy, Hanging):
    gym.register(f"{env.__name__}-v0", entry_point=env)
