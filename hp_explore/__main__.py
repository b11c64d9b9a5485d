"""`python -m hp_explore`, which is also how `torchrun -m` starts the command line."""

import sys

from hp_explore.cli import main

sys.exit(main())
