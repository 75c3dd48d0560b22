"""What --shards needs around its step, which is in `step_variants/sharded.py`. docs/shards.md explains the mode."""
