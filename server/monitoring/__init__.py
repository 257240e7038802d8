"""What a server shows to Prometheus and TensorBoard."""
