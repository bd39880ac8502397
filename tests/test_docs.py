"""The manual's examples run, and its links resolve."""

import re

import pytest
from helpers import ROOT, read_python_examples, run_script

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(filter(read_python_examples, PAGES)), ids=get_page_id)
def test_python_examples_run_beside_a_users_own_model_script(page, road, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/lake").symlink_to(road)
    for name in ("model", "preprocess", "augment"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the script of the user was imported')")
    (tmp_path / "example.py").write_text("\n".join(read_python_examples(page)))
    result = run_script(tmp_path / "example.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", sorted(PAGES), ids=get_page_id)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
