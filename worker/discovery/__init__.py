"""Finding this worker's rank and server, and starting a server when that falls to it."""
