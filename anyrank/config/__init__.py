"""Reading and checking the values of options, be they a zoo model's or those of a recipe's function."""
