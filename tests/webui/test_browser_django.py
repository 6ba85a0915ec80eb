"""The UI inside a Django project, in a real browser."""

from playwright.sync_api import expect

from tests.integrations.django.conftest import database, figures, project  # noqa: F401
from tests.integrations.django.test_ui import serve  # noqa: F401
from tests.support.browser import watched_page


def test_an_expired_django_session_offers_a_link_to_sign_in(serve, browser):  # noqa: F811
    staff = serve("wsgi")("staff")
    origin = str(staff.base_url).rstrip("/")
    with watched_page(browser, origin) as page:
        session = {"name": "sessionid", "value": staff.cookies["sessionid"], "url": origin}
        page.context.add_cookies([session])
        page.goto("/jobs/?period=4h")
        page.context.clear_cookies()
        page.keyboard.press("r")

        link = page.get_by_role("link", name="Sign in again")
        expect(link).to_be_visible()
        expect(page.locator("#table")).to_contain_text("1 class")
        login = page.request.get(link.get_attribute("href"))
        assert login.url == f"{origin}/admin/login/?next=/jobs/%3Fperiod%3D4h"
