"""The site and the slides, opened from disk in a browser that has no network."""

import contextlib
import re
import subprocess

import nbformat
import pytest

from tests.support import ROOT, wait_until

pytestmark = pytest.mark.browser
CORE = ["00", "01", "02", "03", "04", "05", "06", "07", "13"]
EVERY_SLIDE = """() => Reveal.getSlides().map((slide, number) => {
    Reveal.slide(number);
    const frame = slide.getBoundingClientRect();
    const outside = [...slide.querySelectorAll("*")].map(it => it.getBoundingClientRect())
        .some(box => box.right > frame.right + 1 || box.bottom > frame.bottom + 1);
    const cut = slide.scrollWidth > slide.clientWidth || frame.bottom > innerHeight;
    return {overflows: outside || cut, fit: Number(slide.style.getPropertyValue("--fit"))};
})"""


@pytest.fixture(scope="module")
def built():
    subprocess.run(["make", "html", "slides"], cwd=ROOT, check=True)
    return ROOT / "build"


@pytest.fixture
def page(browser):
    """No page may ask for anything but a file, miss a file, or have an error in a script."""
    faults = []
    with contextlib.closing(browser.new_context(offline=True)) as context:
        context.on("request", lambda it: it.url.startswith(("file:", "data:", "about:")) or faults.append(it.url))
        context.on("requestfailed", lambda it: faults.append(it.url))
        context.on("weberror", lambda it: faults.append(it.error))
        yield context.new_page()
    assert faults == []


def assert_subscript_is_drawn(formula):
    base, subscript = (part.bounding_box() for part in formula.locator("msub").first.locator("> *").all())
    assert subscript["x"] > base["x"] and subscript["y"] > base["y"] and "\\" not in formula.text_content()


@pytest.mark.parametrize("number", CORE)
def test_a_deck_has_the_lessons_diagrams_questions_and_figures_and_no_slide_overflows(number, built, page):
    (path,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    taught = nbformat.writes(nbformat.read(path, 4)).partition("## Appendix")[0]
    page.goto((built / "slides" / f"{path.stem}.html").as_uri())
    page.wait_for_function("Reveal.isReady()")
    slides = page.evaluate(EVERY_SLIDE)
    assert [(n, it) for n, it in enumerate(slides, 1) if it["overflows"] or it["fit"] < 0.7] == []
    assert page.locator("section > p", has_text="Predict.").count() == taught.count("**Predict.")
    assert page.locator(".fragment").count() == taught.partition("## Quiz")[2].count("<summary>Answer")
    assert page.locator("img").count() == taught.count(".svg)") + taught.count('"alt":')
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.alt)")


def test_a_deck_shows_a_formula_and_opens_the_speakers_notes(built, page):
    page.goto((built / "slides" / "index.html").as_uri())
    page.get_by_role("link", name="Two-network PPO").click()
    page.wait_for_function("window.Reveal?.isReady() && Reveal.getTotalSlides() > 1")
    page.evaluate("Reveal.slide(Reveal.getSlides().findIndex(it => it.querySelector('math[display=block]')))")
    assert_subscript_is_drawn(page.locator("section.present math[display=block]"))
    with page.expect_popup() as opened:
        page.keyboard.press("s")
    opened.value.get_by_text("An action also affects the steps after it").first.wait_for()


def test_the_site_shows_formulas_enlarges_a_diagram_and_leads_to_an_exercise_and_its_solution(built, page):
    page.goto((built / "html" / "index.html").as_uri())
    page.locator("article").get_by_role("link", name="04 Two-network PPO").first.click()
    page.wait_for_load_state()
    assert_subscript_is_drawn(page.locator("math[display=block]").first)
    diagram, large = page.locator("article img[src$='.svg']").first, page.locator("dialog img")
    diagram.click()
    assert diagram.evaluate("it => it.naturalWidth") > 500
    assert large.bounding_box()["width"] > 1.4 * diagram.bounding_box()["width"]
    page.keyboard.press("Escape")
    assert not large.is_visible()
    page.locator("article").get_by_role("link", name="exercises/04_shard.py").click()
    page.locator("article").get_by_text("NotImplementedError").first.wait_for()
    page.locator("article").get_by_role("link", name="Solution of 04_shard").click()
    page.locator("article").get_by_text("Why this is right").first.wait_for()


def test_every_link_of_the_site_leads_to_a_page_and_a_section(built, page):
    for path in (built / "html").rglob("*.html"):
        for target, section in re.findall(r'<a [^>]*href="(?!https?:)([^"#]*)#?([^"]*)"', path.read_text()):
            text = (path.parent / (target or path.name)).read_text()
            assert not section or f'id="{section}"' in text, (path, target, section)
    page.goto((built / "html" / "notebooks" / "11_scaling.html").as_uri())
    page.locator("article a[href$='#beside-other-libraries']").click()
    heading = page.get_by_role("heading", name="Beside other libraries")
    assert wait_until(lambda: 0 <= heading.bounding_box()["y"] < 200, 10)
