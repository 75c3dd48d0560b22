"""A pretend GPU for `anyrank check`, on which a recipe's device faults show without any real GPU."""
