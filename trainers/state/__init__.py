"""A recipe's state: finding it, taking a snapshot of it, and turning it into what a checkpoint can hold."""
