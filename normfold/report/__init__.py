"""Views of one report: terminal, JSON, JUnit, Markdown and HTML."""
