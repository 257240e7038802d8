"""The arena and the kernels that update it, for servers and workers alike. No torch. Internal."""
