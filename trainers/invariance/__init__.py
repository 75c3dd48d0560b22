"""What makes a forward pass give the same result however the global batch is split among the ranks."""
