"""Starting, joining, watching and ending the processes of a run."""
