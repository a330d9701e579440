import sys

from steps_py.cli.main import main

sys.exit(main())
