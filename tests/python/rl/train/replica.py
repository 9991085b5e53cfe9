"""One replica of `pulse-rl train`. A failure prints its message where the test can read it."""

import sys
from contextlib import redirect_stderr
from io import StringIO

from pulse_rl.__main__ import main

with redirect_stderr(StringIO()) as errors:
    status = main()
if status:
    print(errors.getvalue())
sys.exit(status)
