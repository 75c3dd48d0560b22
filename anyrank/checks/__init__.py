"""Looking for faults in a user's code: before training, during it, and in `anyrank check`. It changes no result."""
