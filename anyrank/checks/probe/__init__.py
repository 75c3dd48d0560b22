"""Finding what makes a recipe depend on the number of processes. `split_probe.py` is the way in."""
