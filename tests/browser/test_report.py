"""The HTML report, opened as a file in a browser that has no network."""

import pytest

import hp_explore as hp
from tests.support.small_models import HOSTILE, hostile_model

pytestmark = pytest.mark.browser


def test_the_report_draws_offline_and_names_stay_text(browser, tmp_path):
    program, file = hp.trace(*hostile_model()), tmp_path / "report.html"
    plan = hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp")
    hp.infer(program, plan).export(file)
    requests, trouble = [], []
    with browser.new_context(offline=True, viewport={"width": 900, "height": 900}) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", trouble.append)
        page.on("console", lambda said: said.type == "error" and trouble.append(said.text))
        page.goto(file.as_uri(), timeout=120_000)
        page.locator("[data-drawn]").nth(3).wait_for(timeout=120_000)
        for summary in page.locator("summary").all():
            summary.click()
        text = page.locator("main").text_content()
        assert all(name in text for name in HOSTILE)
        assert "all-reduce over tp" in text and "fits 80 GB" in text
        assert page.locator(".hpx-chart .bars path").count() > 4
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 900
    assert (requests, trouble) == ([file.as_uri()], [])
