"""The things that turn inputs into outputs: each side of a comparison is a runner."""
