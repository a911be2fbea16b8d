"""The demo model, the corpus of real models, and a census of their norms."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
