"""The machinery behind per-sample dropout, which `invariance/random_ops.py` uses."""
