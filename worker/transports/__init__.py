"""The ways that tensors travel: in messages, through a shared buffer, or not at all."""
