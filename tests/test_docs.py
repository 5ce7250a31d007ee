"""Every command in the manual is run by a test or says that it is not, and its links work.

To add a block of commands to a page, do one of these:

- Have a test run what `commands(page, language, "some text in the block")` returns. With no text,
  that call returns all of the page's blocks in the language. See tests/manual/pages.py.
- Give the block the line `# Not run by the tests, because ...`.
"""

import ast
import re
from collections import defaultdict
from functools import cache

import pytest

from packwell.operators import OPERATORS
from tests.manual.pages import FENCED, NOT_RUN, blocks, select, shown
from tests.support.paths import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
COMMANDS = {"sh", "bash", "console", "python"}
OUTPUT_OR_CONFIGURATION = {"text", "json", "yaml", "protobuf"}
LOOKS_LIKE_A_COMMAND = re.compile(
    r"^(\$ )?(packwell|curl|docker|kubectl|make|pip|python|serve|export|import) ", re.MULTILINE
)


def calls_of_commands(statement):
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "commands":
            yield [ast.literal_eval(argument) for argument in node.args]


@cache
def runners():
    """Maps each page and block to the tests that take it, or to the constants that tests use."""
    found = defaultdict(list)
    for path in ROOT.glob("tests/**/test_*.py"):
        source = path.read_text()
        if not re.search(r"^from tests\.manual\.pages import .*\bcommands\b", source, re.MULTILINE):
            continue
        module = ast.parse(source)
        names = [node for node in ast.walk(module) if isinstance(node, ast.Name)]
        used = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        for statement in module.body:
            for page, *selection in calls_of_commands(statement):
                if isinstance(statement, ast.Assign):
                    name = ast.unparse(statement.targets[0])
                    assert name in used, f"{path} takes {name} from {page}, and never uses it"
                else:
                    name = statement.name
                    assert name.lower().startswith("test"), f"{name} in {path} is no test"
                for code in select(page, *selection):
                    found[page, code].append(f"{path.relative_to(ROOT)}::{name}")
    return dict(found)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_fenced_and_names_its_language(page):
    prose = FENCED.sub("", (ROOT / page).read_text())
    assert not re.findall(r"\n\n(?: {4}|\t).*|.*(?:```|~~~).*", prose)
    for language, code in blocks(page):
        assert language in COMMANDS | OUTPUT_OR_CONFIGURATION, code
        assert language in COMMANDS or not LOOKS_LIKE_A_COMMAND.search(code), code


@pytest.mark.parametrize("page", PAGES)
def test_every_command_is_run_or_says_that_it_is_not(page):
    for language, code in blocks(page):
        if language not in COMMANDS:
            continue
        tests = runners().get((page, code))
        if NOT_RUN.search(code):
            assert not tests, f"{tests} run this block, which says that none does:\n{code}"
        else:
            assert tests, f"no test runs this block, and it does not say why:\n{code}"


def test_every_operator_has_an_example():
    code = shown("docs/operators.md", "python")
    assert all(f"pw.{operator.__name__}(" in code for operator in OPERATORS.values())


@pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings}, link


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    roots = [ROOT, ROOT / "service", ROOT / "service/packwell", ROOT / "kernels/packwell_kernels"]
    for name in re.findall(r"`([\w/]+/\w+\.py)`", page.read_text()):
        assert any((root / name).exists() for root in roots), name
