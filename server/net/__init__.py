"""From bytes on a socket to whole requests, and back."""
