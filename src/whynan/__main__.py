import sys

from whynan.cli.main import main

sys.exit(main())
