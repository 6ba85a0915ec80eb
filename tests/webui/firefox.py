"""The Firefox on PATH, which Playwright drives over WebDriver BiDi with no driver program."""

import contextlib
import os
import shutil
import socket

from playwright.sync_api import expect, sync_playwright

from tests.support.browser import PATIENCE_MS

# Playwright turns off updates, telemetry and Safe Browsing. These turn off the other services.
_PREFERENCES = {
    "browser.region.network.url": "",
    "browser.topsites.contile.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


def _through_proxy(port):
    """Firefox sends all but loopback requests there."""
    return {
        "network.proxy.type": 1,
        "network.proxy.failover_direct": False,
        "network.proxy.allow_bypass": False,
        **{f"network.proxy.{scheme}": "127.0.0.1" for scheme in ("http", "ssl")},
        **{f"network.proxy.{scheme}_port": port for scheme in ("http", "ssl")},
    }


@contextlib.contextmanager
def firefox():
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "Firefox is not on PATH; scripts/test installs it"
    expect.set_options(timeout=PATIENCE_MS)
    with socket.socket() as closed_port, sync_playwright() as playwright:
        # It never listens, so a service that a later Firefox adds cannot leave the machine either.
        closed_port.bind(("127.0.0.1", 0))
        with playwright.firefox.launch(
            channel="moz-firefox",
            executable_path=program,
            firefox_user_prefs=_PREFERENCES | _through_proxy(closed_port.getsockname()[1]),
            # Without this, a release build ignores services.settings.server.
            env={**os.environ, "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},
        ) as browser:
            yield browser
