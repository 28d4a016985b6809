"""Makes vector environments, describes their spaces, and refuses those that the trainer cannot handle."""

import dataclasses
import importlib.metadata
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np

from course_lib.errors import UsageError

Observations = Literal["vector", "discrete", "image"]
VectorEnv = gym.vector.VectorEnv[Any, Any, Any]


@dataclass(frozen=True)
class Spaces:
    observations: Observations
    shape: tuple[int, ...]  # of one observation; for discrete ones, (how many there are,)
    actions: int  # how many there are to choose from, or how many numbers make a continuous one
    continuous: bool = False
    first_observation: int = 0  # where discrete observations start

    @property
    def inputs(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def of(cls, observations: gym.Space[Any], actions: gym.Space[Any], name: str = "The environment") -> Self:
        """Describe the spaces of one environment, or refuse them."""
        continuous = isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating)
        if not (continuous or isinstance(actions, gym.spaces.Discrete)):
            raise UsageError(
                f"{name} has actions {_brief(actions)}, but the trainer needs Discrete or a Box of floats. "
                "Convert them with gymnasium.wrappers.TransformAction."
            )
        choices = gym.spaces.flatdim(actions)
        if isinstance(observations, gym.spaces.Discrete):
            return cls("discrete", (int(observations.n),), choices, continuous, int(observations.start))
        if not (isinstance(observations, gym.spaces.Box) and 1 <= len(observations.shape) <= 3):
            raise UsageError(
                f"{name} has observations {_brief(observations)}, but the trainer needs Discrete, a Box of one to "
                "three dimensions, or a Dict or Tuple of fixed size. Convert them with "
                "gymnasium.wrappers.FlattenObservation or TransformObservation."
            )
        is_image = len(observations.shape) == 3 or (len(observations.shape) == 2 and observations.dtype == np.uint8)
        return cls("image" if is_image else "vector", tuple(map(int, observations.shape)), choices, continuous)


def _brief(space: gym.Space[Any]) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 80 else f"{type(space).__name__}(...)"


def find_env(env_id: str) -> gym.envs.registration.EnvSpec:
    """Look up an id. For `module:Id`, import the module first."""
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        return gym.spec(name)
    except (gym.error.Error, ModuleNotFoundError) as error:
        advice = ""
        if not module and isinstance(error, gym.error.NamespaceNotFound | gym.error.NameNotFound):
            advice = f" If a package registers it, name the package's module too: `{_likely_module(name)}:{name}`."
        raise UsageError(f"Cannot find the environment `{env_id}`. {error}{advice}") from None


def _likely_module(env_id: str) -> str:
    """Guess which installed module registers an id, without importing any. `ALE/Pong-v5` gives `ale_py`."""
    word = re.split("[/-]", env_id)[0]
    for _, module, _ in pkgutil.iter_modules():
        if word.lower() in (module.lower(), *module.lower().split("_")) and module not in sys.stdlib_module_names:
            return module
    for package in importlib.metadata.distributions():
        if any(needed.startswith("gymnasium") for needed in package.requires or ()):
            for file in package.files or ():
                if file.parts[1:] == ("__init__.py",) and re.search(rf"""["']{re.escape(word)}\b""", file.read_text()):
                    return file.parts[0]
    return "module"


def make_envs(env_id: str, count: int, vectorization: str = "auto") -> VectorEnv:
    """Return `count` copies of an environment that step together. Each resets on the step after its episode ends.

    Dict and Tuple observations are flattened into one vector, in which a Discrete part is one-hot.
    """
    spec = dataclasses.replace(find_env(env_id), order_enforce=False)  # a wrapper fewer: they are reset first anyway
    try:
        envs = gym.make_vec(spec, count, None if vectorization == "auto" else vectorization)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"The environment `{env_id}` needs a package that is not installed. {error}") from None
    try:
        autoreset = envs.metadata.get("autoreset_mode", gym.vector.AutoresetMode.NEXT_STEP)
        if autoreset != gym.vector.AutoresetMode.NEXT_STEP:
            raise UsageError(f"`{env_id}` has a vector version with {autoreset}. Use `--vectorization sync`.")
        if is_composite(envs.single_observation_space):
            envs = gym.wrappers.vector.FlattenObservation(envs)
        Spaces.of(envs.single_observation_space, envs.single_action_space, f"`{env_id}`")
    except UsageError:
        envs.close()
        raise
    return envs


def is_composite(space: gym.Space[Any]) -> bool:
    """Return whether this is a Dict or Tuple space that can be flattened into a vector."""
    return isinstance(space, gym.spaces.Dict | gym.spaces.Tuple) and space.is_np_flattenable


def stepper(envs: VectorEnv) -> Callable[[Any], Iterable[Any]]:
    """Return a function from actions to observations, rewards, terminated and truncated. Call it after a reset.

    Sync environments are stepped directly. Their own `step` also merges the info dicts, which nothing here reads,
    and fills its arrays one element at a time: a fifth of its cost for an environment as quick as CartPole.
    """
    if type(envs) is not gym.vector.SyncVectorEnv or envs.autoreset_mode != gym.vector.AutoresetMode.NEXT_STEP:
        return lambda actions: envs.step(actions)[:4]
    outcomes: list[Any] = [(None, 0, False, False)] * envs.num_envs

    def step(actions: Any) -> Iterable[Any]:
        outcomes[:] = [
            (env.reset()[0], 0, False, False, {}) if last[2] or last[3] else env.step(action)
            for env, action, last in zip(envs.envs, actions, outcomes, strict=True)
        ]
        return list(zip(*outcomes, strict=True))[:4]

    return step


def spaces_of(envs: VectorEnv) -> Spaces:
    return Spaces.of(envs.single_observation_space, envs.single_action_space)


def sizes(envs: VectorEnv) -> tuple[int, int]:
    """Return the number of inputs and the number of actions."""
    return gym.spaces.flatdim(envs.single_observation_space), gym.spaces.flatdim(envs.single_action_space)
