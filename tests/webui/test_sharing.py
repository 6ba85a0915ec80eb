import histostore
from tests.webui.scenes import flush
from webui import create_app
from webui.sharing import MADE_AT_HEADER


def test_refreshes_share_a_copy_but_never_get_their_own_or_an_older_one(metrics):
    browser = create_app(authorize=lambda: True).test_client()

    def refresh(shown, path="/"):
        return browser.get(path, headers={MADE_AT_HEADER: shown.headers[MADE_AT_HEADER]})

    def record(name):
        histostore.record(name, 1)
        flush()

    record("FirstJob")
    mine, theirs = browser.get("/"), browser.get("/")
    mine = refresh(mine)
    record("SecondJob")

    assert refresh(theirs).text == mine.text and "SecondJob" not in mine.text
    assert "SecondJob" in browser.get("/").text
    assert "SecondJob" in refresh(theirs, "/?period=4h").text
    assert "SecondJob" in refresh(mine).text
