"""What happens in one step. Read `backprop.py` first: it has the usual step, and the others are variants of it."""
