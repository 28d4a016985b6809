"""What nbval cannot see in the lessons, and proof that it sees the rest."""

import copy
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import nbformat
import pytest

from tests.support import ROOT

LESSONS = sorted((ROOT / "notebooks").glob("[0-9][0-9]_*.ipynb"))
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]


def blind_spots(notebook):
    """Return the reasons why nbval would pass this notebook without really checking it."""
    cells, reasons = code_cells(notebook), []
    if [cell.execution_count for cell in cells] != list(range(1, len(cells) + 1)):
        reasons.append("not executed from top to bottom")
    marks = [cell.source + " ".join(cell.metadata.get("tags", [])) for cell in cells]
    if any(re.search(r"(?i)nbval[-_]|raises-exception|VALIDATE_IGNORE", mark) for mark in marks):
        reasons.append("a cell is exempt")
    if any(re.search(r"(?m)^\s*!", cell.source) for cell in cells):
        reasons.append("a shell command can fail unnoticed")
    return reasons


@each_lesson
def test_nbval_has_no_blind_spot(path):
    assert blind_spots(nbformat.read(path, 4)) == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"execution_count": None, "outputs": []}, "not executed from top to bottom"),
        ({"source": "1 / 0  # NBVAL_SKIP"}, "a cell is exempt"),
        ({"source": "!python script.py"}, "a shell command can fail unnoticed"),
    ],
)
def test_a_blind_spot_is_rejected(change, reason):
    notebook = copy.deepcopy(nbformat.read(LESSONS[0], 4))
    code_cells(notebook)[-1].update(change)
    assert blind_spots(notebook) == [reason]


@each_lesson
def test_a_lesson_has_its_frame_and_described_figures(path):
    notebook = nbformat.read(path, 4)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    for part in (
        "**The question.**",
        "**After this lesson you can**",
        "### Exercise",
        "## Key points",
        "## Sources",
    ):
        assert part in prose
    outside_code = re.sub(r"(?s)```.*?```", "", prose)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", outside_code):
        assert (path.parent / target).exists(), target
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    figures = [output for output in outputs if "image/png" in output.get("data", {})]
    assert figures and all(figure.metadata["image/png"]["alt"] for figure in figures)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert path.stat().st_size < 1_000_000


@each_lesson
def test_a_lesson_opens_with_a_diagram_and_ends_with_a_quiz(path):
    cells = nbformat.read(path, 4).cells
    prose = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert "**The short answer.**" in cells[0].source and ".svg)" in cells[0].source
    for alt, diagram in re.findall(r"!\[(.*)\]\((.+\.svg)\)", prose):
        assert alt and ElementTree.parse(path.parent / diagram).findtext("{*}title"), diagram
    quiz = prose.partition("## Quiz")[2].partition("\n## ")[0]
    assert 3 <= quiz.count("<summary>Answer</summary>") <= 5


@each_lesson
def test_a_lesson_folds_its_checks_and_fits_the_screen(path):
    notebook = nbformat.read(path, 4)
    shown = re.findall(r"(?s)```\w*\n(.*?)```", "\n".join(cell.source for cell in notebook.cells))
    for cell in code_cells(notebook):
        folded = cell.metadata.get("jupyter", {}).get("source_hidden", False)
        assert folded == ("hide-input" in cell.metadata.get("tags", [])), "JupyterLab and the site must fold alike"
        if folded:
            assert cell.source.startswith(("# ", "%%writefile")), "its first line is its label"
        else:
            assert not re.search(r"(?m)^assert |plt\.", cell.source), cell.source
            shown.append(cell.source)
    assert [line for code in shown for line in code.splitlines() if len(line) > 100] == []


def test_every_lesson_writes_the_same_ddp_setup():
    copies = []
    for path in LESSONS:
        sources = [cell.source for cell in code_cells(nbformat.read(path, 4))]
        if parts := [it.partition("\n")[2] for it in sources if re.match(r"%%writefile (-a )?\S+/ddp_setup.py", it)]:
            copies.append("\n".join(parts))
    assert len(copies) >= 8 and len(set(copies)) == 1


@each_lesson
def test_the_scripts_in_a_lesson_pass_ruff(path, tmp_path):
    """ruff skips a cell that starts with %%writefile."""
    scripts = [cell.source for cell in code_cells(nbformat.read(path, 4)) if cell.source.startswith("%%writefile")]
    assert scripts
    for script in scripts:
        magic, _, body = script.partition("\n")
        file = tmp_path / magic.split()[-1]
        assert file.parent == tmp_path / "scripts" / path.stem[:2]
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a" if " -a " in magic else "w") as out:
            out.write(body.rstrip("\n") + "\n")
    ruff = [sys.executable, "-m", "ruff", "check", "--no-cache", "--config", "pyproject.toml", tmp_path]
    ruff += ["--extend-per-file-ignores", "forgot.py:F841"]  # its unused wrapper is the fault that lesson 00 shows
    done = subprocess.run(ruff, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.cold
def test_nbval_fails_when_lesson_03_stops_averaging(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks" / "03_ddp_from_scratch.ipynb", 4)
    averaging = "dist.all_reduce(parameter.grad)"
    (index,) = [i for i, cell in enumerate(code_cells(notebook)) if averaging in cell.source]
    script = code_cells(notebook)[index]
    script.source = script.source.replace(averaging, "pass")
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "notebooks" / "03.ipynb")
    for name in ("conftest.py", "pyproject.toml", "notebooks/nbval.cfg"):
        shutil.copy(ROOT / name, tmp_path / name)
    command = [sys.executable, "-m", "pytest", "--nbval", "--exitfirst", "notebooks"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"1 failed, {index + 1} passed" in done.stdout  # the very next cell, which runs the script


def test_every_link_to_a_section_has_an_anchor_for_jupyterlab():
    """JupyterLab gives a heading another id than GitHub and the site do."""
    for path in (*LESSONS, ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, section in re.findall(r"\]\((?!https?:)([^)#\s]*)#([^)]+)\)", path.read_text()):
            assert f'<a id="{section}"></a>\n\n#' in (path.parent / (target or path.name)).read_text(), (path, section)
