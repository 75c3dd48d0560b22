"""`anyrank verify`: short runs on several numbers of processes, which must give the same result."""
