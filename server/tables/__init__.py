"""The server's part in the tables that no worker holds: drawing them, giving ids their rows, and searching them."""
