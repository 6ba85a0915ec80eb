"""``manage.py histostore ...``: the command line, with the project's settings."""

import argparse
from typing import Any

from django.core.management.base import BaseCommand

from histostore.cli.main import main


class Command(BaseCommand):  # type: ignore[misc]
    help = "Runs a histostore command, such as doctor or top, with this project's settings."
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    def handle(self, *args: str, **_: Any) -> None:
        main(list(args))
