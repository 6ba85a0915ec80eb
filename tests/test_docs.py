import functools
import re
import textwrap
from dataclasses import fields
from pathlib import Path

import click
import pytest
from docutils import core, nodes

from histostore.cli.main import commands
from histostore.settings import Settings
from tests.support.programs import run_program

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]


@functools.cache
def parse(page):
    return core.publish_doctree(page.read_text(), settings_overrides={"halt_level": 2})


def local_targets(page):
    tree = parse(page)
    targets = [link.get("refuri", "") for link in tree.findall(nodes.reference)]
    targets += [image["uri"] for image in tree.findall(nodes.image)]
    paths = [target.partition("#")[0] for target in targets if not re.match(r"\w+:", target)]
    return {(page.parent / path).resolve() for path in paths if path}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_valid_and_its_links_lead_somewhere(page):
    assert [target for target in local_targets(page) if not target.exists()] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= local_targets(PAGES[0])


def test_the_readme_example_runs(worker_env, metrics):
    examples = [block.astext() for block in parse(PAGES[0]).findall(nodes.literal_block)]
    example = next(text for text in examples if text.startswith("import histostore"))
    output = run_program(textwrap.dedent(example), worker_env).stdout
    assert {job.job_class: job.successes for job in metrics.jobs().jobs} == {
        "__main__.send_receipt": 1,
        "reports.Export": 1,
    }
    assert "reports.Export 1" in output
    assert [deploy.label for deploy in metrics.deploys().deploys] == ["d0f12ab3 Add foo to bar"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_link_to_a_section_finds_it(page):
    for link in parse(page).findall(nodes.reference):
        path, _, section = link.get("refuri", "").partition("#")
        if section and not re.match(r"\w+:", path):
            assert section in parse(page.parent / (path or page.name)).ids, link["refuri"]


def test_every_command_and_its_options_are_described():
    page, context = (ROOT / "docs" / "command-line.rst").read_text(), click.Context(commands)
    for name in commands.list_commands(context):
        assert re.search(rf"``{name}\b", page)
        for option in commands.get_command(context, name).params:
            assert not isinstance(option, click.Option) or max(option.opts, key=len) in page


def test_every_setting_is_described():
    described = re.findall(r"``(\w+)``", (ROOT / "docs" / "settings.rst").read_text())
    bookkeeping = {"explicit", "mistakes", "overrides"}
    assert {field.name for field in fields(Settings)} - bookkeeping <= set(described)
