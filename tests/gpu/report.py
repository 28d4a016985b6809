"""`make gpu`: runs all that needs a GPU, part by part, and keeps a report of the parts that have run.

The parts are `tests`, each lesson's number, and `speed`. By default all of them run.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
LESSONS = {path.name[:2]: path for path in sorted(ROOT.glob("notebooks/[0-9][0-9]_*.ipynb"))}
PARTS = ["tests", *LESSONS, "speed"]
NEEDS = ["torch", "numpy", "gymnasium", "matplotlib", "pillow", "psutil", "cloudpickle", "tqdm", "tyro", "nbval"]
SUMMARY = re.compile(r"(?m)(?:^\d+ (?:passed|failed|error).*|(?<=healthy )jobs: .*|^.* / CPU.*)")


def command(part: str, gpus: str, ranks: int) -> list[str]:
    if part == "speed":
        return [sys.executable, "benchmarks/gpu.py"]
    chosen = ["tests/gpu"] if part == "tests" else ["--nbval", f"--ranks={ranks}", str(LESSONS[part].relative_to(ROOT))]
    return [sys.executable, "-m", "pytest", "--quiet", f"--gpus={gpus}", *chosen]


def describe_machine(gpus: str, ranks: int) -> dict[str, str]:
    """Exit with the cause if nothing could run here."""
    installed = {it.name.lower(): it.version for it in reversed(list(importlib.metadata.distributions()))}
    if missing := [name for name in NEEDS if name not in installed]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or use: make gpu PYTHON=another/python")
    import torch

    from course_lib.distributed.placement import usable_gpus
    from course_lib.probe.cores import usable_cores

    if gpus == "simulated":
        hardware = {"GPUs": f"{ranks}, SIMULATED. This checks where tensors are placed, and nothing else."}
    elif not usable_gpus():
        sys.exit(
            f"`make gpu` needs a GPU, but torch {torch.__version__} sees none. To rehearse: make gpu GPUS=simulated"
        )
    else:
        names = [torch.cuda.get_device_name(index) for index in range(usable_gpus())]
        shared = ", shared by the NCCL ranks over loopback" * (len(names) < ranks)
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "none"
        hardware = {"GPUs": f"{len(names)} × {', '.join(dict.fromkeys(names))}{shared}"}
        hardware |= {"CUDA": torch.version.cuda, "NCCL": nccl}
    system = {"System": f"{platform.system()} {platform.machine()}, {usable_cores()} cores", "Ranks": str(ranks)}
    versions = {"Python": platform.python_version()} | {
        name: installed[name] for name in ("torch", "gymnasium", "nbval")
    }
    return hardware | system | versions


def run_part(words: list[str], log: Path) -> dict[str, str]:
    started = time.monotonic()
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # the course need not be installed
    with log.open("w") as file:
        done = subprocess.run(words, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, stdout=file, stderr=file)
    return {
        "result": "FAILED" if done.returncode else "passed",
        "date": time.strftime("%Y-%m-%d"),
        "seconds": f"{time.monotonic() - started:.0f}",
        "details": "; ".join(SUMMARY.findall(log.read_text(errors="replace"))),
    }


def report_text(machine: dict[str, str], results: dict[str, dict[str, str]]) -> str:
    lines = ["# The course on GPUs", "", *(f"- {name}: {value}" for name, value in machine.items()), ""]
    lines += ["| Part | Result | Date | Seconds | Details |", "|---|---|---|---|---|"]
    for part in PARTS:
        cells = results[part].values() if part in results else ["not run", "", "", ""]
        lines.append(f"| {' | '.join([part, *cells])} |")
    return "\n".join([*lines, "", "Each part's whole output is in PART.log, beside this file.", ""])


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--gpus", choices=["real", "simulated"], default="real")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from: {' '.join(PARTS)}")
    machine = describe_machine(options.gpus, options.ranks)

    folder = options.out / f"{options.gpus}-{options.ranks}-ranks"
    folder.mkdir(parents=True, exist_ok=True)
    saved, report = folder / "results.json", folder / "report.md"
    earlier = json.loads(saved.read_text()) if saved.exists() else {}
    results = earlier["results"] if earlier.get("machine") == machine else {}  # one report speaks of one machine
    failed = False
    for part in options.parts or PARTS:
        if (part, options.gpus) == ("speed", "simulated"):
            print("speed: not run, since simulated GPUs have none", flush=True)
        else:
            results[part] = run_part(command(part, options.gpus, options.ranks), folder / f"{part}.log")
            print(f"{part}: {{result}} in {{seconds}} s. {{details}}".format_map(results[part]), flush=True)
            failed |= results[part]["result"] != "passed"
        saved.write_text(json.dumps({"machine": machine, "results": results}))
        report.write_text(report_text(machine, results))
    print(f"The report is {os.path.relpath(report)}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
