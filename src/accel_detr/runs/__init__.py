"""What the commands share: safe files, locks, signals, processes, threads and progress."""
