"""Reads records and draws conclusions. Nothing here touches a live graph."""
