"""Seeing: turns a running forward and backward into plain records, without adding a node to the graph."""
