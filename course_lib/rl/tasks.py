"""The course's own environments: Forager has many inputs and actions, and Catch shows images."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

SIDE = 15
CENTRE = SIDE // 2
FOOD = 36
FULL_ENERGY = 12
# Every jump of at most two steps along the grid, as (rows, columns). Staying put is one of the 13.
JUMPS = tuple((row, column) for row in range(-2, 3) for column in range(-2, 3) if abs(row) + abs(column) <= 2)

Observation = NDArray[np.float32]


class Forager(gym.Env[Observation, np.int64]):
    """Jump around a 15 × 15 field that wraps at its edges, and eat.

    Observation: the 225 cells as seen from the agent, who is always in the centre (1 is food); then the agent's
    energy and the share of the food that is left, both from 0 to 1.
    Reward: 1 for landing on food, which also restores all energy.
    An episode terminates after 12 jumps without food, or when all 36 pieces are eaten. As registered, it is
    truncated after 50 jumps.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0.0, 1.0, (SIDE * SIDE + 2,), np.float32)
        self.action_space = gym.spaces.Discrete(len(JUMPS))
        self._field = np.zeros((SIDE, SIDE), np.float32)
        self._energy = self._food_left = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        free_cells = np.delete(np.arange(SIDE * SIDE), CENTRE * SIDE + CENTRE)
        self._field = np.zeros((SIDE, SIDE), np.float32)
        self._field.flat[self.np_random.choice(free_cells, FOOD, replace=False)] = 1
        self._energy, self._food_left = FULL_ENERGY, FOOD
        return self._observe(), {}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        rows, columns = JUMPS[action]
        self._field = self._field.take(range(rows, rows + SIDE), 0, mode="wrap")  # the field moves, not the agent
        self._field = self._field.take(range(columns, columns + SIDE), 1, mode="wrap")
        eaten = int(self._field[CENTRE, CENTRE])
        self._field[CENTRE, CENTRE] = 0
        self._food_left -= eaten
        self._energy = FULL_ENERGY if eaten else self._energy - 1
        return self._observe(), float(eaten), self._energy == 0 or self._food_left == 0, False, {}

    def _observe(self) -> Observation:
        gauges = np.array([self._energy / FULL_ENERGY, self._food_left / FOOD], np.float32)
        return np.concatenate([self._field.ravel(), gauges])


CELLS = 8
PIXELS_PER_CELL = 2
_BALL, _PADDLE = (255, 160, 0), (0, 160, 255)

Image = NDArray[np.uint8]


class Catch(gym.Env[Image, np.int64]):
    """A ball falls down a random column of an 8 × 8 grid. Move the paddle under it.

    Observation: a colour image, 16 × 16 × 3 bytes. Actions: left, stay, right.
    Reward: after 7 steps the ball lands and the episode terminates, with 1 for a catch and −1 for a miss.
    """

    def __init__(self) -> None:
        side = CELLS * PIXELS_PER_CELL
        self.observation_space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(3)
        self._row = self._column = self._paddle = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Image, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = 0
        self._column, self._paddle = map(int, self.np_random.integers(CELLS, size=2))
        return self._draw(), {}

    def step(self, action: np.int64) -> tuple[Image, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), CELLS - 1)
        self._row += 1
        landed = self._row == CELLS - 1
        reward = 0.0 if not landed else 1.0 if self._paddle == self._column else -1.0
        return self._draw(), reward, landed, False, {}

    def _draw(self) -> Image:
        grid = np.zeros((CELLS, CELLS, 3), np.uint8)
        grid[-1, self._paddle] = _PADDLE
        grid[self._row, self._column] = _BALL
        return grid.repeat(PIXELS_PER_CELL, 0).repeat(PIXELS_PER_CELL, 1)
