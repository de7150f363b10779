"""python -m harness FILE FUNCTION FOLDER: what hvdrun starts for a launched function."""

import sys

from harness import rank

rank.main(*sys.argv[1:])
