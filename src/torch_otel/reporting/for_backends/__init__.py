"""Runs in the courier, and makes the spans that put the whole answer into a trace store."""
