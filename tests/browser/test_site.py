"""A static site of the course, opened as files in a browser that has no network and no kernel."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from hp_explore.cli import main

pytestmark = pytest.mark.browser

CODE = (
    "import torch, hp_explore as hp\nprint('<b>text</b>')\nhp.course.play('all_gather')",
    "sharded = hp.infer(hp.trace(torch.t, torch.ones(2, 2)), hp.Plan(hp.Mesh(x=2), ['[x, _]']))",
    "hp.course.predict(sharded)",
    "hp.explore(sharded.program, plan=sharded.plan)",
)


def test_pictures_players_answers_and_links_work(browser, tmp_path):
    prose = new_markdown_cell("# One\n\n[Again](one.ipynb)")
    nbformat.write(new_notebook(cells=[prose, *map(new_code_cell, CODE)]), tmp_path / "one.ipynb")
    assert main(["site", "--folder", str(tmp_path), "-o", str(tmp_path / "site")]) == 0
    trouble = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", trouble.append)
        page.on("requestfailed", trouble.append)
        page.goto((tmp_path / "site" / "index.html").as_uri())
        page.get_by_role("link", name="Again").click()
        page.wait_for_url("**/one.html")
        page.get_by_role("button", name="Step", exact=True).click()
        assert "Hop 1 of 3" in page.locator("figure:visible").inner_text()
        assert "<b>text</b>" in page.locator(".output > pre").inner_text()
        assert page.get_by_role("button", name="Check").is_disabled()
        page.get_by_text("Answer", exact=True).click()
        assert "[_, x]" in page.locator("details[open]").inner_text()
        assert page.locator(".hpx-still svg").first.is_visible()
    assert trouble == []


def test_a_file_that_is_no_notebook_is_named_and_nothing_is_written(tmp_path, capsys):
    (tmp_path / "notes.ipynb").write_text("# Notes")
    assert main(["site", "--folder", str(tmp_path), "-o", str(tmp_path / "site")]) == 2
    assert "notes.ipynb is no notebook" in capsys.readouterr().err
    assert not (tmp_path / "site").exists()
