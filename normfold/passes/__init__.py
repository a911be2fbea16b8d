"""The rewrites. A pass proposes patches; only the driver checks and applies them."""
