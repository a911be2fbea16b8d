"""Constant scales and shifts per channel, of which BatchNorm is one."""
