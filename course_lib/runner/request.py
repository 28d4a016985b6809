"""What a warm launch passes to its ranks, and where they leave their answers."""

import os
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from course_lib.errors import UsageError

REQUEST = "request.pickle"


@dataclass(frozen=True)
class Request:
    call: bytes  # (worker, args), pickled apart so that only the ranks import what they need
    world_size: int
    backend: str
    device: str
    share_gpus: bool
    blocked_signals: Sequence[int]  # in the keeper, the launcher and the ranks, until a rank unblocks them
    # The fork server is older than the request, so it has to be told the caller's present state.
    cwd: str
    environment: dict[str, str]
    path: list[str]


@dataclass(frozen=True)
class FileWorker:
    """A function in a file."""

    file: str
    function: str

    def __call__(self, *args: Any) -> Any:
        worker = getattr(load_module(self.file), self.function, None)
        if not callable(worker):
            raise UsageError(f"`{self.file}` defines no function `{self.function}`.")
        return worker(*args)


def load_module(file: str) -> types.ModuleType:
    """Import a file into a rank. It is read afresh, and cached bytecode is bypassed."""
    path = Path(os.path.abspath(file))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_worker"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    sys.argv[:] = [file]
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # a cache cannot tell two edits of a sibling module within one second apart
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)  # so that a result may be of a class from this file
    return module


def result_file(folder: Path, rank: int) -> Path:
    return folder / f"result-{rank}.pickle"
