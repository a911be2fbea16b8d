"""Read and write model files, without loading their large weights."""
