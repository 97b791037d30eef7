"""Entry point of `python -m cfdebias`."""

import sys

from cfdebias.cli import main

sys.exit(main())
