"""`python -m voxelgram`."""

import sys

from voxelgram.cli import main

if __name__ == "__main__":
    sys.exit(main())
