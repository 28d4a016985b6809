"""Environments for the tests of the templates. They import nothing from the course."""

import os

import gymnasium as gym
import numpy as np


class Doors(gym.Env):
    """Ten times, open the door that the observation names. Half of the others are locked, and raise if opened.

    The observation does not show the locks, and the named door is locked one time in five. A policy can therefore not
    learn to do without the mask. The best mean return is 8, and random legal actions get about 2.
    """

    observation_space = gym.spaces.Discrete(6)
    action_space = gym.spaces.Discrete(6, start=1)

    def __init__(self):
        self.legal = np.ones(6, np.int8)  # one array for every step, as some environments have

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.deal()

    def deal(self):
        self.named = int(self.np_random.integers(6))
        self.legal[:] = self.np_random.random(6) < 0.5
        self.legal[self.named] = self.np_random.random() < 0.8
        self.legal[self.named - 1] = 1
        return self.named, {"action_mask": self.legal}

    def step(self, action):
        if not (self.action_space.contains(action) and self.legal[action - 1]):
            raise RuntimeError(f"illegal action {action}")
        reward, self.steps = float(action - 1 == self.named), self.steps + 1
        observation, info = self.deal()
        if self.steps == 10:
            self.legal[:] = 0
        return observation, reward, self.steps == 10, False, info


class Troubled(Doors):
    """Raises once a file `crash` exists in the working directory, and hangs once a file `hang` does."""

    def step(self, action):
        if os.path.exists("crash"):
            os.remove("crash")
            raise RuntimeError("the simulator has crashed")
        while os.path.exists("hang"):
            open("hanging", "w").close()
        return super().step(action)


class Counter(gym.Env):
    """Shows the number of steps so far, pays 1 for each, and terminates after `length` of them."""

    observation_space = gym.spaces.Box(0, 100, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 1.0, self.count == self.length, False, {}


gym.register("Doors-v0", Doors, disable_env_checker=True)
gym.register("Troubled-v0", Troubled, disable_env_checker=True)
gym.register("Terminates-v0", Counter, kwargs={"length": 2})
gym.register("Truncated-v0", Counter, kwargs={"length": 99}, max_episode_steps=2)
