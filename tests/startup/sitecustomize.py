"""Python runs this first in each process that gets `support.environment`. conftest.py says why it pays."""

import gc

gc.set_threshold(100_000)
