"""Give two models one interface, so that they can be compared."""
