import sys

from xpuray.cli import main

sys.exit(main())
