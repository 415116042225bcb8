"""Starting, stopping and restarting ranks."""
