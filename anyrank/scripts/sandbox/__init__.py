"""Running the user's code so that it changes no file, uploads nothing, and leaves no process behind.

The kernel keeps the files, so it does not matter which library or program writes. `sandbox.py` is the way in. All this
is meant for the accidents of ordinary code, and not for code that tries to get out.
"""
