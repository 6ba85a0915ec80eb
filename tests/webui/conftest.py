import contextlib
import time

import pytest

import webui
from histostore.alerting.background import BackgroundChecker
from tests.webui import scenes

# A page that takes itself to be hidden does not refresh in the middle of a drag or a hover.
_HIDDEN = 'Object.defineProperty(document, "hidden", { value: true })'


@pytest.fixture(autouse=True)
def the_same_however_long_it_takes(monkeypatch, checkers_end_with_their_test):
    """Neither a new minute nor the server's first check changes a test's scene."""
    monkeypatch.setattr(scenes, "counted_from", time.time())
    monkeypatch.setattr(BackgroundChecker, "start", lambda own: None)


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

        def open_page(path="/", app=None, *, refreshes=False, **options):
            origin = stack.enter_context(serving(app or webui.create_app(authorize=lambda: True)))
            page = stack.enter_context(watched_page(browser, origin, **options))
            if not refreshes:
                page.add_init_script(_HIDDEN)
            page.goto(path)
            return page

        yield open_page


@pytest.fixture
def bad_deploy(configure):
    configure(insights=True)
    scenes.record_a_bad_deploy()
    scenes.record_usage("main", 400e6, 1.5)
    scenes.record_restart("crashed", "Report", signal="SIGKILL")
