"""`anyrank check` for a recipe. `checker.py` is the way in."""
