"""Tests of the layout of the report and the front page, rendered in a browser."""

from typing import NamedTuple

import pytest

from harness.projects import HOSTILE

A4_WIDTH = 688  # The printable width, in CSS pixels.
MIN_CONTRAST_RATIO = 4.5  # WCAG level AA.
FIND_OVERFLOWING_ELEMENTS = """[...document.body.querySelectorAll(':not(svg *)')].filter(element =>
    element.getBoundingClientRect().right > innerWidth + 1
    || (element.clientWidth && !element.matches('svg')
        && element.scrollWidth > element.clientWidth + 1)
).map(element => element.outerHTML.slice(0, 80))"""
# Returns the background's luminance, plus WCAG's offset of 0.05, and the lowest contrast of a text.
MEASURE_CONTRAST = """() => {
    const weights = [.2126, .7152, .0722];
    const getLuminance = colour => colour.match(/\\d+/g).slice(0, 3).reduce(
        (sum, value, index) => sum + weights[index] * ((value / 255 + .055) / 1.055) ** 2.4, .05);
    const background = getLuminance(getComputedStyle(document.body).backgroundColor);
    const ratios = [...document.body.querySelectorAll('*')]
        .map(element => getLuminance(getComputedStyle(element).color))
        .map(text => Math.max(text / background, background / text));
    return [background, Math.min(...ratios)];
}"""


class Medium(NamedTuple):
    width: int
    media_type: str
    color_scheme: str
    expects_dark_background: bool


MEDIA = {
    "desktop": Medium(1280, "screen", "light", expects_dark_background=False),
    "dark phone": Medium(320, "screen", "dark", expects_dark_background=True),
    "print": Medium(A4_WIDTH, "print", "dark", expects_dark_background=False),
}


def open_report(browser, project, medium):
    """Open the report of `project` in `medium`, and return the page and unexpected browser events.

    The event list collects console messages, page errors, dialogs and network requests.
    """
    page = browser.new_page(viewport={"width": medium.width, "height": 800})
    page.emulate_media(media=medium.media_type, color_scheme=medium.color_scheme)
    unexpected_events = []

    def record_event(event):
        unexpected_events.append(event)

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:")):
            record_event(request)

    for event_name in ("console", "pageerror", "dialog"):
        page.on(event_name, record_event)
    page.on("request", record_network_request)
    page.goto(f"file://{project.outcome.location}/report.html")
    return page, unexpected_events


def assert_page_is_legible(page, medium):
    background_luminance, contrast_ratio = page.evaluate(MEASURE_CONTRAST)
    assert (background_luminance < 0.2) == medium.expects_dark_background
    assert contrast_ratio > MIN_CONTRAST_RATIO
    assert page.evaluate(FIND_OVERFLOWING_ELEMENTS) == []


@pytest.mark.parametrize("medium", MEDIA.values(), ids=MEDIA)
def test_pages_render_legibly_in_each_medium(full_run, browser, medium):
    page, _ = open_report(browser, full_run, medium)

    assert "the best simple baseline under the same rules" in page.inner_text(".lead")
    assert page.locator("#metrics td").last.is_visible()
    assert page.locator(".checks td").last.is_visible()
    assert_page_is_legible(page, medium)

    page.get_by_role("link", name="the front page").first.click()
    assert_page_is_legible(page, medium)


def test_markup_in_input_data_is_not_executed_by_the_linked_pages(full_run, browser):
    page, unexpected_events = open_report(browser, full_run, MEDIA["desktop"])
    assert HOSTILE[:32] in page.inner_text("body")

    page.get_by_role("link", name="the front page").first.click()
    page.get_by_role("link", name=full_run.live_release).first.click()

    assert page.url.endswith("report.html")
    assert unexpected_events == []
