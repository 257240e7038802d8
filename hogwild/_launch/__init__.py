"""Starting a server and its workers together, from a command or from a function."""
