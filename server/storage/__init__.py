"""What outlives a server: its arena's folder, and its checkpoints."""
