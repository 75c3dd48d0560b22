"""`anyrank run`: every rank runs the whole of a one-GPU script, and the calls of its modules are split.

Rank 0 is the script's real process. It alone prints, writes, loads data, reads the clock and takes signals. The others
get its results, and so they all take the same way through the script.

start.py      starts the other ranks. main.py joins them, runs the script and ends the job.
patches.py    lists everything that is replaced in Python, torch and other libraries. Start here.
meetings.py   is how the ranks keep in step. watch.py and drift.py end a job in which they have not.
calls.py      splits the calls of modules, with the code that recipes use. gradients.py completes the gradients.
outside.py    shares the clock, fresh seeds, downloads and trackers. files.py, loaders.py and signals.py do the rest.
"""
