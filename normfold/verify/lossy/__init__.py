"""Judge a conversion that may lose what its number formats must."""
