"""Run both sides, and hold their difference to its limit."""
