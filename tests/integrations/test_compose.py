"""The Compose file of the manual. No Docker runs here, so this reads it."""

import yaml

from tests.integrations.figures import documented


def compose():
    return yaml.safe_load(documented("production.rst", "compose"))


def test_no_secret_is_in_a_command_which_would_show_it_and_cut_it_at_an_ampersand():
    services = compose()["services"]
    assert [name for name, each in services.items() if "$" in each["command"]] == []
    assert services["check"]["environment"]["HISTOSTORE_NOTIFY"] == "${NOTIFY_URL}"


def test_journals_are_on_an_ordinary_volume_that_any_user_can_write():
    worker = compose()["services"]["worker"]
    [(volume, folder)] = (each.split(":") for each in worker["volumes"])
    assert compose()["volumes"][volume] is None
    # A new volume takes the mode of the image's folder, and Docker's /dev/shm there is root's.
    assert folder == worker["environment"].get("TMPDIR") == "/var/tmp"
