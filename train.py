"""One run, or a sweep with -m. The settings are in conf/; `--help` lists them."""

import sys

from balanced.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
