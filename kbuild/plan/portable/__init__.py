"""What lets sources that include torch's headers build under the stable ABI."""
