"""Going on when a rank runs out of memory: `recovery.py` drops the step, and `savings.py` finds a leaner way."""
