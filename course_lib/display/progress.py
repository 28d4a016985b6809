"""The trainer's progress bar."""

import sys
from pathlib import Path
from typing import Never

from tqdm import tqdm

from course_lib.display.terminal import TerminalView
from course_lib.rl.metrics import newest_row


class TrainingView(TerminalView):
    """Follows metrics.csv as it grows, so the ranks themselves draw nothing."""

    def __init__(self, metrics: Path, total_steps: int) -> None:
        super().__init__()
        self._metrics, self._total_steps = metrics, total_steps
        self._first_size = metrics.stat().st_size if metrics.exists() else 0  # those rows are an earlier run's
        self._bar: tqdm[Never] | None = None

    def write(self, rank: int | None, stream: str, text: str) -> None:
        with tqdm.external_write_mode():
            super().write(rank, stream, text)

    def tick(self) -> None:
        super().tick()
        if not (row := self._newest_row()):
            return
        if self._bar is None:
            interval = 0.2 if sys.stderr.isatty() else 5  # a log file needs few redraws
            done = int(row["steps"])
            self._bar = tqdm(
                total=self._total_steps, initial=done, unit=" steps", unit_scale=True, mininterval=interval
            )
        self._bar.set_postfix_str(f"return {row['return_mean']:.1f}", refresh=False)
        self._bar.update(int(row["steps"]) - self._bar.n)

    def close(self) -> None:
        self.tick()
        if self._bar is not None:
            self._bar.close()
        super().close()

    def _newest_row(self) -> dict[str, float]:
        is_new = self._metrics.exists() and self._metrics.stat().st_size != self._first_size
        row = newest_row(self._metrics) if is_new else {}
        return row if row.keys() >= {"steps", "return_mean"} and row["steps"] >= 0 else {}
