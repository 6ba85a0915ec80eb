"""The API pages say what the code does."""

import dataclasses
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import histostore
from histostore.query.results import Document

DOCS = Path(__file__).parents[2] / "docs"


def block_after(marker, page):
    text = (DOCS / page).read_text(encoding="utf-8")
    return textwrap.dedent(re.search(rf"{marker}\n\n((?: {{4}}.*\n|\n)+)", text)[1])


def test_the_first_example_prints_what_the_page_says_and_gives_the_sample_document(
    worker_env, metrics
):
    example = block_after("code-block:: python", "python-api.rst")

    printed = subprocess.check_output([sys.executable, "-c", example], env=worker_env, text=True)

    assert printed.strip() == block_after("That prints::", "python-api.rst").strip()
    sample = json.loads(block_after("code-block:: json", "http-api.rst"))
    document = metrics.jobs(period="8h", q="mail").to_dict()
    of_the_moment = {key: document[key] for key in ("start", "end", "notes", "kept_since")}
    assert document == sample | of_the_moment


def test_every_key_of_every_document_is_described():
    def with_descendants(kind):
        return [kind, *(each for sub in kind.__subclasses__() for each in with_descendants(sub))]

    assert histostore.Metrics  # Naming it loads every kind of result.
    # The checker's own documents are stored, and never shown.
    kinds = [each for each in with_descendants(Document) if ".alerting." not in each.__module__]
    keys = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    # These name stored fields and settings, which would pass for keys of the same name.
    pages = [p for p in DOCS.glob("*.rst") if p.stem not in ("storage", "settings", "benchmarks")]
    described = re.findall(r"``(\w+)``", "".join(page.read_text("utf-8") for page in pages))

    assert {key for key in keys if not key.startswith("_")} <= set(described)


def test_every_public_name_is_described():
    page = (DOCS / "python-api.rst").read_text(encoding="utf-8")
    methods = [name for name in vars(histostore.Metrics) if not name.startswith("_")]

    entries = re.findall(r"^``(?:histostore\.)?(\w+)", page, re.MULTILINE)
    # The methods that have a route are only listed, since its page describes them.
    routed = re.findall(r"``(\w+)\(", page.partition("of the same name")[2].partition("Results")[0])
    described = entries + routed

    assert {*histostore.__all__, *methods} <= set(described)
