"""`python -m ccl`, and `deepspeed --module ccl` for any command on many ranks."""

import sys

from ccl.cli import main

sys.exit(main())
