"""Logging to the console, metrics.jsonl, wandb and the HTML report."""
