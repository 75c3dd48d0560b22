"""The steps that differ from the usual one in `steps.py`, and the choice among them."""
