"""Recognise norms by algebra, however they are spelled."""
