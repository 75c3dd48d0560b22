"""What runs inside a checked script's processes. `main.py` shows how the parts fit together.

Each part replaces some functions of torch or of Python for good, since the process ends with the script.
"""
