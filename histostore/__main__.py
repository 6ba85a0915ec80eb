"""``python -m histostore``."""

from histostore.cli.main import main

if __name__ == "__main__":
    main()
