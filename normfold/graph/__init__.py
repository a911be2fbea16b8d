"""A model opened for editing: questions about nodes, patches, and the editor that applies them."""
