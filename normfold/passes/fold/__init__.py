"""Passes that fold constant scales and shifts into linear ops."""
