import contextlib

import pytest

import webui
from tests.webui import scenes


@pytest.fixture
def client(configure):
    configure()
    return webui.create_app(authorize=lambda: True).test_client()


@pytest.fixture
def insights_client(configure):
    configure(insights=True)
    return webui.create_app(authorize=lambda: True).test_client()


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium  # Some environments have no Playwright.

    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    from tests.support.browser import serving, watched_page

    with contextlib.ExitStack() as stack:

        def open_page(path="/", app=None, **options):
            origin = stack.enter_context(serving(app or webui.create_app(authorize=lambda: True)))
            page = stack.enter_context(watched_page(browser, origin, **options))
            page.goto(path)
            return page

        yield open_page


@pytest.fixture
def bad_deploy(configure):
    configure(insights=True)
    scenes.record_a_bad_deploy()
    scenes.record_usage("main", 400e6, 1.5)
    scenes.record_restart("crashed", "Report", signal="SIGKILL")
