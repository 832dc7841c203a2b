import sys

from mlx_lattice.cli import main

sys.exit(main())
