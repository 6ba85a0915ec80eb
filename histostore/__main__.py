"""The ``histostore`` command, and ``python -m histostore``."""

import sys
from importlib.util import find_spec


def main() -> None:
    if find_spec("click") is None:
        print("error: The histostore command needs click: pip install click", file=sys.stderr)
        sys.exit(2)
    from histostore.cli import main as commands

    commands.main()


if __name__ == "__main__":
    main()
