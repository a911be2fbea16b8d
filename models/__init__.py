"""The demo model, the corpus of real models, and a census of their norms."""
