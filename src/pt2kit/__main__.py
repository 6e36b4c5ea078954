"""``python -m pt2kit``."""

import sys

from pt2kit.cli import main

if __name__ == "__main__":
    sys.exit(main())
