"""Starting processes, ending them on a signal or a failure, and every setting that holds for a whole process."""
