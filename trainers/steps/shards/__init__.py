"""The step of --shards, and all that it needs. docs/concepts/reproducibility.md explains the mode."""
