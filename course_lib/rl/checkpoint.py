"""checkpoint.pt: tensors and plain values only, so that it loads with `weights_only=True`."""

import io
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from course_lib.errors import UsageError
from course_lib.rl.agent import Agent
from course_lib.rl.envs import Spaces
from course_lib.rl.networks import policy_for
from course_lib.rl.normalisers import Normalisers
from course_lib.rl.settings import Settings

FORMAT = 3
_PARTS = "policy value policy_optimizer value_optimizer inputs actions settings metrics recent_returns"


def save_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    data = io.BytesIO()  # torch.save would hide a full disk behind an error of its own
    torch.save({"format": FORMAT, **_on_cpu(contents)}, data)
    write_atomically(path, data.getvalue())


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the contents. Those of an older format keep its number, and gain the keys that it lacked."""
    if not os.path.isfile(path):
        raise UsageError(f"There is no checkpoint file `{path}`.")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises half a dozen types, depending on where the file is damaged
        raise UsageError(f"`{path}` is damaged, or is not a checkpoint ({type(error).__name__}).") from error
    if not (isinstance(contents, dict) and isinstance(contents.get("format"), int)):
        raise UsageError(f"`{path}` was not written by `ddp-course train`: it has no format number.")
    if contents["format"] > FORMAT:
        raise UsageError(
            f"`{path}` has format {contents['format']}, but this version of ddp-course reads only up to {FORMAT}. "
            "Upgrade ddp-course."
        )
    if contents["format"] == 1 and contents.keys() >= {"inputs", "actions"}:
        spaces = Spaces("vector", (contents["inputs"],), contents["actions"])
        contents |= {"spaces": vars(spaces), "normalisers": {}}
    return contents


def load_run(path: str | os.PathLike[str]) -> dict[str, Any]:
    """As `load_checkpoint`, but refuse a file that lacks a part of a run."""
    contents = load_checkpoint(path)
    if missing := [key for key in (*_PARTS.split(), "spaces", "normalisers") if key not in contents]:
        raise UsageError(f"`{path}` was not written by `ddp-course train`: it has no `{missing[0]}`.")
    return contents


def load_policy(path: str | os.PathLike[str]) -> nn.Module:
    """Return the policy of a checkpoint, on the CPU and in the precision in which it was trained.

    It takes the environment's own observations: if they were normalised, the normaliser is part of it.
    """
    contents = load_checkpoint(path)
    return policy_of(contents if contents.keys() >= {"policy", "spaces"} else load_run(path))


def policy_of(contents: dict[str, Any]) -> nn.Module:
    spaces = Spaces(**contents["spaces"])
    policy = policy_for(spaces)
    policy.load_state_dict(contents["policy"], assign=True)
    normalisers = Normalisers(spaces, contents.get("settings", {}).get("normalize", "none"))
    normalisers.load_state_dict(contents["normalisers"])
    return normalisers.in_front_of(policy)


def settings_of(contents: dict[str, Any], path: Path) -> Settings:
    try:
        return Settings(**contents["settings"])
    except TypeError:
        raise UsageError(f"`{path}` is not from a PPO run, so `--resume` cannot continue it.") from None


def check_fits(contents: dict[str, Any], path: Path, env: str, agent: Agent) -> None:
    """Refuse to continue a run with another environment, or with other normalisers."""
    trained_on, spaces = settings_of(contents, path).env, Spaces(**contents["spaces"])
    if trained_on != env:
        raise UsageError(f"`{path}` was trained on `{trained_on}`, not `{env}`. Choose another folder for this run.")
    if spaces != agent.spaces:
        raise UsageError(f"`{env}` has changed since `{path}` was trained: it had {spaces}, and has {agent.spaces}.")
    if contents["normalisers"].keys() != agent.normalisers.state_dict().keys():
        normalize = contents["settings"].get("normalize", "none")
        raise UsageError(f"`{path}` was trained with `--normalize {normalize}`, which a resumed run cannot change.")


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


def write_atomically(path: Path, data: bytes) -> None:
    """Write beside `path`, then rename. However the process ends, `path` is either the old file or the new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
