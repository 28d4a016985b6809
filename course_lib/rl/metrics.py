"""metrics.csv and evaluations.csv, which can be read while they grow. Does not import torch."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from course_lib.errors import UsageError

METRICS, CHECKPOINT = "metrics.csv", "checkpoint.pt"
EVALUATIONS, BEST = "evaluations.csv", "best.pt"
_TAIL_BYTES = 1024  # several rows


def check_unused(folder: Path) -> None:
    """Refuse a folder that holds a run already, or that cannot be made."""
    for name in (METRICS, CHECKPOINT):
        if os.path.exists(folder / name):
            raise UsageError(f"`{folder}` already holds a run ({name}). Add `--resume`, or choose another folder.")
    check_writable(folder)


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(f"Cannot write a run to `{folder}`: `{existing}` is not a folder that you can write to.")


def append_row(path: Path, row: Mapping[str, float], first: bool, sync: bool = False) -> None:
    """Add a row. The first creates the file, and fails if another run has got there before."""
    with path.open("x" if first else "a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([row.keys(), row.values()] if first else [row.values()])
        if sync:
            file.flush()
            os.fsync(file.fileno())


def read_metrics(path: str | os.PathLike[str]) -> dict[str, list[float]]:
    """Return the columns of a metrics.csv by name. A last row that is still being written is left out."""
    try:
        header, rows = _table(Path(path).read_text(encoding="utf-8-sig"))
        if header and "update" not in header:
            raise ValueError("it has no column `update`")
        records = [_numbers(header, row) for row in rows]
    except ValueError as error:
        raise UsageError(f"`{path}` is not a comma-separated metrics file as the trainer writes it: {error}.") from None
    return {name: [record[name] for record in records] for name in header}


def newest_row(path: Path) -> dict[str, float]:
    """Return the last whole row, or {} if there is none. It reads only the two ends of the file, so it stays quick."""
    try:
        with path.open("rb") as file:
            names = file.readline()
            file.seek(max(file.tell(), os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            whole_lines = file.read().split(b"\n")[:-1]
        header, rows = _table((names + whole_lines[-1]).decode("utf-8-sig"))
        return _numbers(header, rows[-1])
    except (OSError, ValueError, IndexError):
        return {}


def text_before(path: Path, columns: Sequence[str], update: int) -> str:
    """Return the file as it was before `update`. A resumed run writes the later rows again."""
    header, rows = _table(path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else "")
    if header and [name for name in header if name] != list(columns):
        raise UsageError(f"`{path}` does not have the trainer's columns. Move it away, and the run starts a new one.")
    try:
        earlier = [row[: len(columns)] for row in rows if len(row) >= len(columns) and float(row[0]) < update]
    except ValueError as error:
        raise UsageError(f"`{path}` is damaged ({error}). Move it away, and the run starts a new one.") from None
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([columns, *earlier])
    return text.getvalue()


def _table(text: str) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows, without blank lines, and without a last row that was cut off."""
    lines = ([cell.strip() for cell in row] for row in csv.reader(text.splitlines()))
    header, *rows = [row for row in lines if any(row)] or [[]]
    if rows and len(rows[-1]) < len(header) and not text.endswith("\n"):
        rows.pop()
    return header, rows


def _numbers(header: list[str], row: list[str]) -> dict[str, float]:
    return dict(zip(header, (float(cell or "nan") for cell in row), strict=True))
