"""The dry run, which tries a recipe on a few samples to find what would depend on the number of processes."""
