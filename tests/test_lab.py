"""`ddp-course lab` from a wheel, and in a real browser."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import psutil
import pytest

from course_lib.course import course_files
from tests.support import COMMAND, ROOT, WORKERS, assert_gone, noted_pids, wait_until

SCROLL_TO = """text => { const notebook = jupyterapp.shell.currentWidget.content;
    return notebook.scrollToCell(notebook.widgets.find(it => it.model.sharedModel.source.includes(text))) }"""


@pytest.mark.packaging
def test_the_wheel_carries_the_course(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    copy = [sys.executable, "-m", "course_lib", "lab", "--copy-only"]
    subprocess.run(copy, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert course_files(tmp_path / "ddp-course") == course_files(ROOT)
    assert {"templates", "diagrams", "workshop"} <= {name.parent.name for name in course_files(ROOT)}
    for name in course_files(ROOT):
        assert (tmp_path / "ddp-course" / name).read_bytes() == (ROOT / name).read_bytes()
    shutil.copy(ROOT / "notebooks" / "00_tour.ipynb", tmp_path / "ddp-course" / "notebooks" / "00_tour.yours-1.ipynb")
    collect = [sys.executable, "-m", "pytest", "--nbval", "--collect-only", "--quiet"]
    cells = subprocess.check_output(collect, cwd=tmp_path / "ddp-course", text=True).splitlines()
    lessons = {f"notebooks/{path.name}" for path in (ROOT / "notebooks").glob("*.ipynb")}
    assert {cell.partition("::")[0] for cell in cells if "::" in cell} == lessons


@pytest.fixture(scope="module")
def lab(tmp_path_factory, browser):
    """JupyterLab on a new copy of the course, and a page that has been sent to its front door."""
    course, private = tmp_path_factory.mktemp("course"), tmp_path_factory.mktemp("jupyter")
    folders = {f"JUPYTER_{name}_DIR": str(private) for name in ("RUNTIME", "CONFIG")}
    options = ["--no-browser", "--ip", "127.0.0.1", "--expose-app-in-browser", "--LabApp.news_url=None"]
    options += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    server = subprocess.Popen([*COMMAND, "lab", *options, course, "--no-outputs"], env=os.environ | folders)
    try:
        (file,) = wait_until(lambda: [path for path in private.glob("jpserver-*.json") if path.stat().st_size])
        assert wait_until(lambda: any(it.status == "LISTEN" for it in psutil.Process(server.pid).net_connections()))
        with browser.new_page() as page:
            page.set_default_timeout(240_000)
            page.goto("{url}?token={token}".format(**json.loads(file.read_text())))
            page.get_by_role("heading", name="A tour").wait_for()
            page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.ready")
            yield page, course
    finally:
        server.terminate()
        server.wait(30)


def command(page, name):
    page.evaluate("name => { jupyterapp.commands.execute(name) }", name)


def code_cells(page):
    cells = page.evaluate("() => jupyterapp.shell.currentWidget.model.toJSON().cells")
    return [cell for cell in cells if cell["cell_type"] == "code" and cell["source"]]


@pytest.mark.browser
def test_lesson_00_opens_runs_and_shows_described_pictures(lab):
    page, course = lab
    assert page.evaluate("() => jupyterapp.commands.execute('notebook:run-all-cells')")
    cells = code_cells(page)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not [output for cell in cells for output in cell["outputs"] if output["output_type"] == "error"]
    assert "verdict: diverged" in json.dumps(cells)
    assert (course / "notebooks" / "scripts" / "00" / "race-2" / "metrics.csv").exists()
    for text, alt in (("**The question.**", "one for each rank"), ("# Run the race", "Two learning curves")):
        page.evaluate(SCROLL_TO, text)
        image = page.get_by_alt_text(alt)
        image.wait_for()
        assert wait_until(lambda image=image: image.evaluate("image => image.naturalWidth") > 500)


@pytest.mark.browser
def test_a_link_to_a_section_leads_to_that_section(lab):
    page, _ = lab
    page.evaluate(SCROLL_TO, "repeats the race nine times")
    page.get_by_role("link", name="performance page").click()
    shown = "() => jupyterapp.shell.currentWidget.title.label"
    assert wait_until(lambda: page.evaluate(shown) == "performance.md", 30)
    page.get_by_role("link", name="GPUs", exact=True).click()
    page.get_by_role("link", name="simulated GPUs", exact=True).first.click()  # to the end of the same page
    heading = page.get_by_role("heading", name="Simulated GPUs")
    assert wait_until(lambda: 0 < heading.bounding_box()["y"] < 500, 30)
    page.get_by_role("link", name="place", exact=True).click()  # to the end of another page
    heading = page.get_by_role("heading", name="Backend and device")
    assert wait_until(lambda: 0 < heading.bounding_box()["y"] < 500, 30)
    page.get_by_role("tab", name="00_tour.ipynb").click()


@pytest.mark.browser
def test_the_stop_button_leaves_no_rank(lab, tmp_path):
    page, _ = lab
    command(page, "notebook:insert-cell-below")
    source = f"from course_lib import run; run({str(WORKERS)!r}, ['stubborn', {str(tmp_path)!r}])"
    page.evaluate("text => jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.setSource(text)", source)
    command(page, "notebook:run-cell")
    pids = noted_pids(tmp_path)
    page.locator('[data-command="notebook:interrupt-kernel"]').first.click()
    assert wait_until(lambda: "All ranks of the job were ended." in json.dumps(code_cells(page)), 30)
    assert_gone(pids)
