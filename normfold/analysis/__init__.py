"""What a graph computes: layouts, the norm algebra and channel affines. Reads only."""
