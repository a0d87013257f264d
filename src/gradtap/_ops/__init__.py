"""Tables of what is known about single ops."""
