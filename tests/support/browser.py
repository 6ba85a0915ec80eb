"""A real Chromium, and a real server for it to visit."""

import contextlib
import shutil
import threading

from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

PATIENCE_MS = 45_000
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) =>
  console.error(`CSP violation: ${event.violatedDirective} ${event.blockedURI}`));
"""


@contextlib.contextmanager
def chromium():
    """Launch the one on PATH, or else Playwright's own; with neither, Playwright raises."""
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-gpu", "--no-sandbox"]
        with playwright.chromium.launch(executable_path=program, args=arguments) as browser:
            yield browser


@contextlib.contextmanager
def serving(app):
    """Serve a WSGI application on loopback, and yield its URL."""
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02})
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


@contextlib.contextmanager
def watched_page(browser, origin, *, tolerate=None, **context_options):
    """Yield a page that fails the test on a console error, a dialog or a foreign request."""
    complaints = []

    def on_console(message):
        if message.type in ("error", "warning") and not (tolerate and tolerate in message.text):
            complaints.append(message.text)

    def on_request(request):
        if not request.url.startswith((origin, "data:", "blob:")):
            complaints.append(f"request to {request.url}")

    def on_dialog(dialog):
        complaints.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    with browser.new_context(base_url=origin, **context_options) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(_REPORT_VIOLATIONS)
        page = context.new_page()
        page.on("console", on_console)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", on_request)
        page.on("dialog", on_dialog)
        yield page
    assert not complaints, complaints
