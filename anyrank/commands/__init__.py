"""The work of each command but `train`, which is `trainers/job.py`. None of them knows one zoo model from another."""
