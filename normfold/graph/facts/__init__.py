"""What is provably true of each value: its type, its shape, and whether it is a constant."""
