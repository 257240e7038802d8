"""The docs against the product."""

import re

import pytest
from support import ROOT, cli

import hogwild

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_public_name_and_command_is_in_the_reference():
    text = (ROOT / "docs/api.md").read_text()
    commands = re.findall(r"^    (\w+)", cli("--help").stdout, re.MULTILINE)
    assert "serve" in commands
    for name in (*hogwild.__all__, *(f"hogwild {command}" for command in commands)):
        assert re.search(rf"`(hogwild\.)?{name}\b", text)
