"""The same as `boxforge convert`."""

import sys

from boxforge.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
