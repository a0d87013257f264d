"""Renders and stores records."""
