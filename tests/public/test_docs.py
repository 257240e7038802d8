"""The docs against the product."""

import ast
import re
import shlex

import pytest
from released import surface
from support import ROOT

import hogwild

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_code_and_commands_parse_and_its_names_exist(page):
    text, parser = page.read_text(), surface._parser()
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        ast.parse(block)
    for block in re.findall(r"^```(?:sh|console)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        for command in re.findall(r"^(?:\$ )?hogwild ([^>|&#\n]*)", block.replace("\\\n", ""), re.MULTILINE):
            parser.parse_args(shlex.split(command))
    modules = {"a3c", "lightning", "ray", "transformers", "protocol", "engine", "server", "worker"}
    assert set(re.findall(r"(?<![\w/.-])hogwild\.([A-Za-z]\w*)", text)) <= {*hogwild.__all__, *modules}


def test_every_public_name_and_command_is_in_the_reference():
    text = (ROOT / "docs/api.md").read_text()
    commands = re.findall(r"^    (\w+)", surface._parser().format_help(), re.MULTILINE)
    assert "serve" in commands
    for name in (*hogwild.__all__, *(f"hogwild {command}" for command in commands)):
        assert re.search(rf"`(hogwild\.)?{name}\b", text)


def test_help_explains_every_flag_and_gives_examples_that_parse():
    parser = surface._parser()
    (commands,) = parser._subparsers._group_actions
    for name, command in commands.choices.items():
        assert all(action.help for action in command._actions), name
        examples = re.findall(rf"^ +hogwild ({name}\b[^>|#\n]*)", command.format_help(), re.MULTILINE)
        assert examples, name
        for example in examples:
            parser.parse_args(shlex.split(example))
