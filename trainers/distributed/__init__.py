"""Starting processes, joining them in a process group, and ending them all when one stops or fails."""
