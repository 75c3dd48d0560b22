"""Running a user's script or notebook in several processes, and watching how they end. Nothing here judges it.

The command calls `processes.py`. Each process then runs the script with `running.py`, and reports with `status.py`.
"""
