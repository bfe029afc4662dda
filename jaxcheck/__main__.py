"""`python -m jaxcheck`."""

import sys

from jaxcheck._cli.command import main

if __name__ == "__main__":
    sys.exit(main())
