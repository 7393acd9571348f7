import re

import pytest

import chart
from support.manual import PAGES, ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_one_command_runs_every_test_that_uses_a_gpu():
    listed = re.search(r"^GPU_TESTS :=((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text(), re.M)[1]
    selected = [ROOT / name for name in listed.replace("\\", "").split()]
    uses = re.compile(r"mark\.gpu|\btriton_device\b|support\.kernels")
    files = [file for file in ROOT.glob("tests/*/*.py") if uses.search(file.read_text())]
    assert files and all(path.exists() for path in selected)
    for file in files:
        assert file.parent.name == "support" or any(map(file.is_relative_to, selected)), file


def test_the_chart_shows_the_table():
    assert (ROOT / "docs/speed.svg").read_text() == chart.draw()
