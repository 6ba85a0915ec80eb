import contextlib
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.conftest import PROJECT_ROOT
from tests.integrations.figures import Figures, documented
from tests.integrations.harness import WorkerCommand

SHOP = "tests.integrations.django.shop"
URLS = """
from django.contrib import admin
from django.urls import path
urlpatterns = [path("admin/", admin.site.urls)]
"""
USERS = """
from django.contrib.auth.models import Group, User
from django.core.management import call_command
call_command("migrate")
User.objects.create_user("staff", password="secret", is_staff=True)
User.objects.create_user("customer", password="secret")
User.objects.create_user("operator", password="secret").groups.add(Group.objects.create(name="ops"))
"""


class Project:
    """Set up as docs/django.rst says. No HISTOSTORE_ variable is in its environment."""

    def __init__(self, folder, env, variables):
        self.folder = folder
        self.env = {name: value for name, value in env.items() if "HISTOSTORE" not in name}
        self.env |= {"DJANGO_SETTINGS_MODULE": "settings", "PROJECT_FOLDER": str(folder)}
        self.env |= {"PYTHONPATH": f"{PROJECT_ROOT}:{folder}"}
        self.commands = contextlib.ExitStack()
        (folder / "urls.py").write_text(URLS + documented("django.rst", "django-urls"))
        self.configure(f"from {SHOP}.base import *\n" + documented("django.rst", "django-settings"))
        self.configure("\n".join(f"{name} = {value!r}" for name, value in variables.items()))

    def configure(self, source):
        with (self.folder / "settings.py").open("a") as settings:
            print(textwrap.dedent(source), file=settings)

    def start(self, *arguments, **env):
        command = WorkerCommand(["-B", "-m", *arguments], self.env | env, cwd=self.folder)
        return self.commands.enter_context(command)

    def manage(self, *arguments, **env):
        command = [sys.executable, "-B", "-m", "django", *arguments]
        options = {"env": self.env | env, "cwd": self.folder, "capture_output": True, "text": True}
        return subprocess.run(command, timeout=180, **options)

    def shell(self, source, **env):
        source = f"from {SHOP}.tasks import *\n{textwrap.dedent(source)}"
        result = self.manage("shell", "-v", "0", "-c", source, **env)
        assert result.returncode == 0, result.stderr
        return result.stdout


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    project = Project(
        tmp_path_factory.mktemp("migrated"), os.environ, {"HISTOSTORE_ENABLED": False}
    )
    project.shell(USERS)
    return project.folder / "db.sqlite3"


@pytest.fixture
def project(database, tmp_path, worker_env):
    shutil.copy(database, tmp_path)
    variables = {name: value for name, value in worker_env.items() if "HISTOSTORE" in name}
    project = Project(tmp_path, worker_env, variables)
    with project.commands:
        yield project


@pytest.fixture
def figures(configure):
    configure(insights=True)
    return Figures(f"{SHOP}.tasks.")
