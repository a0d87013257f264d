"""Changing: gates that rewrite gradients, and custom backwards."""
