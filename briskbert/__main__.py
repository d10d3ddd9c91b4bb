import sys

from briskbert.cli import main

sys.exit(main())
