"""Shows a job in a notebook cell: a live panel while it runs, then everything in rank order.

Each output has two forms. People see the HTML. nbval compares the plain text, which holds only what repeats from run
to run: each rank's stdout, the verdict and its cause. The live panel's plain text never changes, because nbval
compares the first version of a display with the stored, last one.
"""

import html
import os
import re
import time
from collections.abc import Iterable

from IPython.display import display

from course_lib.comparison.runs import Comparison
from course_lib.diagnosis.findings import Finding, shorten_paths
from course_lib.display.palette import NEUTRAL, rank_color, rank_name
from course_lib.display.text import (
    closing_lines,
    evidence_lines,
    in_rank_order,
    readable_lines,
    transcript,
)
from course_lib.runner.result import Output, Run

_REFRESH_SECONDS = 0.25
_LIVE_LINES, _LIVE_CHARACTERS = 8, 4000  # per rank
_SUCCESS_COLOR, _FAILURE_COLOR = "#009E73", "#D55E00"


class CellView:
    def __init__(self) -> None:
        self._tails: dict[int | None, str] = {}
        self._notice = ""
        self._started = self._refreshed = time.monotonic()
        self._shown = _panel([_note("starting…")])
        self._live = display({"text/plain": "", "text/html": self._shown}, raw=True, display_id=True)

    def write(self, rank: int | None, stream: str, text: str) -> None:
        self._tails[rank] = (self._tails.get(rank, "") + text[-_LIVE_CHARACTERS:])[-_LIVE_CHARACTERS:]

    def notice(self, text: str) -> None:
        self._notice = _note(html.escape(text))

    def tick(self) -> None:
        if (now := time.monotonic()) - self._refreshed >= _REFRESH_SECONDS:
            self._refreshed = now
            self._update([*self._latest_lines(), self._notice, _note(f"running, {now - self._started:.0f} s")])

    def close(self) -> None:
        """Leave the last lines on show, for a job that was interrupted."""
        self._update(self._latest_lines())

    def clear(self) -> None:
        self._update([])

    def _latest_lines(self) -> list[str]:
        ranks = sorted(self._tails, key=lambda rank: (rank is None, rank))
        return [_process(rank, Output("\n".join(readable_lines(self._tails[rank])[-_LIVE_LINES:]))) for rank in ranks]

    def _update(self, blocks: Iterable[str]) -> None:
        if (panel := _panel(blocks)) != self._shown:
            self._shown = panel
            self._live.update({"text/plain": "", "text/html": panel}, raw=True)


def show_run(run: Run, in_place_of: object = None) -> None:
    """Display the whole result, with the cause of a failure on top."""
    blocks = [_finding(finding, NEUTRAL if run.verdict == "ok" else _FAILURE_COLOR) for finding in run.findings]
    blocks += [_process(rank, output) for rank, output in in_rank_order(run) if output.stdout or output.stderr]
    blocks += [_note(html.escape(text)) for text in run.stops]
    color = _SUCCESS_COLOR if run.verdict == "ok" else _FAILURE_COLOR
    where = f", on {run.hardware.ran_on}" if run.hardware else ""
    verdict = f'verdict: <b style="color:{color}">{run.verdict}</b>{where}'
    if details := "".join(f"<div>{_prose(line)}</div>" for line in closing_lines(run)):
        verdict = f"<details><summary>{verdict}</summary>{details}</details>"
    blocks.append(_note(verdict))
    _show(transcript(run), blocks, in_place_of)


def show_comparison(found: Comparison, in_place_of: object = None) -> None:
    color = _SUCCESS_COLOR if found.verdict == "equal" else _FAILURE_COLOR
    blocks = [_finding(it, color if it is found.findings[0] else NEUTRAL) for it in found.findings]
    cause = f" (cause: {found.cause})" * bool(found.cause)
    blocks.append(_note(f'verdict: <b style="color:{color}">{found.verdict}</b>{cause}'))
    _show(f"verdict: {found.verdict}{cause}\n{found.message}", blocks, in_place_of)


def _show(text: str, blocks: Iterable[str], view: object) -> None:
    if isinstance(view, CellView):
        view.clear()
    display({"text/plain": text, "text/html": _panel(blocks)}, raw=True)


def _panel(blocks: Iterable[str]) -> str:
    # The other two classes keep MathJax from reading a rank's dollar signs as mathematics.
    return f'<div class="ddp-course tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _note(markup: str) -> str:
    return f'<div style="font-size:90%;margin-top:4px">{markup}</div>'


def _prose(text: str) -> str:
    return re.sub("`(.+?)`", r"<code>\1</code>", html.escape(text))


def _pre(text: str, style: str = "") -> str:
    style = f"margin:0;padding:0;background:none;white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere;{style}"
    return f'<pre style="{style}">{html.escape(text)}</pre>' if text else ""


def _block(color: str, markup: str) -> str:
    return f'<div style="border-left:4px solid {color};padding-left:8px;margin:4px 0">{markup}</div>'


def _process(rank: int | None, output: Output) -> str:
    stdout = "\n".join(readable_lines(output.stdout))
    stderr = shorten_paths("\n".join(readable_lines(output.stderr, limit=40)), os.getcwd())
    return _block(rank_color(rank), f"<b>{rank_name(rank)}</b>{_pre(stdout)}{_pre(stderr, 'opacity:0.65')}")


def _finding(finding: Finding, color: str) -> str:
    """The course's own words are set as prose, so that nobody takes them for a part of Python's traceback."""
    evidence = "\n".join(readable_lines("\n".join(evidence_lines(finding))))
    advice = _note(_prose(f"Fix: {finding.fix}")) * bool(finding.fix)
    advice += _note(f"Lesson {finding.lesson.partition('_')[0]} covers this.") * bool(finding.lesson)
    return _block(color, f"<div><b>{html.escape(finding.message)}</b></div>{_pre(evidence)}{advice}")
