"""The HTML page in a real browser: the Chromium on PATH, driven by Playwright."""

import shutil
from dataclasses import replace

import pytest

from fxlint.report.formats import render
from fxlint.report.result import Report
from tests.report.reporting import deep_layers, every_kind, hostile

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of some reports. It must ask for nothing else, and log nothing."""
    page, file, requests, messages = browser.new_page(), tmp_path / "report.html", [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))

    def show(reports, width=1200):
        file.write_text(render("html", reports, tmp_path), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert (requests, messages) == ([file.as_uri()], [])


def edges_of(element):
    box = element.bounding_box()
    return box["x"], box["x"] + box["width"]


def middle_of(element):
    box = element.bounding_box()
    return box["y"] + box["height"] / 2


def test_a_finding_shows_its_source_and_its_graph(show, tmp_path):
    page = show(every_kind(tmp_path))
    assert page.inner_text("h1") == "1 target not checked, 2 warnings, 2 places unchecked"
    finding = page.locator(".finding").first
    assert finding.locator("mark").all_inner_texts() == ["count(slot)", "values.sum() / hits", "mean.long()"]

    nodes = finding.locator(".node").all()
    assert [node.get_attribute("class").split()[1] for node in nodes] == ["cause", "cause", "fault", "effect"]
    fault, head = nodes[2], finding.locator(".edges .head").first
    assert middle_of(head) == pytest.approx(middle_of(fault), abs=1)
    assert edges_of(head)[1] == pytest.approx(edges_of(fault)[0], abs=1)
    starts = finding.locator(".edges .edge.cause").evaluate_all(
        "paths => paths.map(path => path.getPointAtLength(0).matrixTransform(path.getScreenCTM()).y)"
    )
    assert starts == pytest.approx([middle_of(node) for node in nodes[:2]], abs=1)


def test_a_fault_in_a_dependency_shows_both_lines(show, tmp_path):
    finding = show(every_kind(tmp_path)).locator(".finding").nth(1)
    assert finding.locator("mark").all_inner_texts() == ["library.normalise(index)", "x / x.norm()"]


def test_gaps_and_failures_are_in_view_and_notes_are_one_click_away(show, tmp_path):
    page = show(every_kind(tmp_path))
    assert page.get_by_text("mylib.fused has no model").is_visible()
    assert page.get_by_text("there is no such file").is_visible()
    note = page.get_by_role("heading", name="a mere note", include_hidden=True)
    assert not note.is_visible()
    page.click(".more > summary")
    assert note.is_visible()


def test_32_blocks_fit_one_screen_and_open_on_a_click(show):
    page = show([Report("deep", layers=deep_layers())])
    assert page.locator(".chart").bounding_box()["height"] < 300
    assert page.locator(".track:visible").count() == 5
    page.get_by_text("block output").click()
    bars = page.locator("[open] .members .track").locator(".likely, .tight").all()
    widths = [bar.bounding_box()["width"] for bar in bars]
    assert len(widths) == 32
    assert widths == sorted(set(widths))
    assert [bar.get_attribute("class") for bar in bars] == ["likely"] * 4 + ["tight"] * 28


def test_bars_meet_the_ticks_and_the_limits(show):
    page = show([Report("deep", layers=deep_layers())])
    output = page.locator(".track").last
    ticks = [
        sum(edges_of(page.locator(".ticks").get_by_text(each, exact=True))) / 2 for each in ("−100", "100")
    ]
    assert edges_of(output.locator(".likely")) == pytest.approx(ticks, abs=1)
    limits = edges_of(output.locator(".low"))[1], edges_of(output.locator(".high"))[0]
    assert edges_of(output.locator(".proven")) == pytest.approx(limits, abs=1)
    in_float32 = page.locator("summary .track").first
    assert edges_of(in_float32.locator(".high"))[0] > limits[1] + 20


@pytest.mark.parametrize("width", [320, 850, 1200])
def test_nothing_is_wider_than_the_screen(show, tmp_path, width):
    first, *rest = every_kind(tmp_path)
    page = show([replace(first, layers=deep_layers()), *rest, *hostile(tmp_path)], width)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator(".track").first.bounding_box()["width"] > 200


def test_the_colours_follow_the_system(show, tmp_path):
    page = show(every_kind(tmp_path))
    brightness = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
    for scheme, sign in (("light", 1), ("dark", -1)):
        page.emulate_media(color_scheme=scheme)
        assert (
            sign * (page.evaluate(brightness, "backgroundColor") - page.evaluate(brightness, "color")) > 180
        )


def test_the_users_text_stays_text(show, tmp_path):
    page = show(hostile(tmp_path))
    assert page.locator("script, img, a:not([href^='#'])").count() == 0
    for part in ("h2", ".finding h3", ".node p", ".source", ".gaps", ".title"):
        assert "<script>c</script> <img src=x>" in page.locator(part).first.inner_text()
