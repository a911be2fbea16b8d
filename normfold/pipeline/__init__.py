"""The commands as library functions, and the driver that applies patches."""
