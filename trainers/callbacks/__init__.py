"""What runs between the steps: a recipe's callbacks, and the moving average of the weights, which is one too."""
