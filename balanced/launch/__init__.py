"""Starting, joining and ending the processes of a run. Hangs are detected in watchdog.py."""
