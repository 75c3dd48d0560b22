"""The run folder and the checkpoint format, and when a run is saved and may be resumed."""
