"""Make a model safe in float16, and convert it."""
