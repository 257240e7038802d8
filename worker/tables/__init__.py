"""Tables whose rows live on the servers."""
