"""The data order, the random key of each sample, and the loader that gives each rank its share of a batch."""
