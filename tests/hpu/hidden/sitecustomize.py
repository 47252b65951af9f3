"""On PYTHONPATH, this hides Intel's bridge from the processes that tests start."""

import sys

sys.modules["habana_frameworks"] = None
