"""`python -m fepipe` is the `fepipe` command."""

import sys

from fepipe._cli import main

if __name__ == "__main__":
    sys.exit(main())
