"""Finding this worker's server, and starting a server when that falls to it."""
