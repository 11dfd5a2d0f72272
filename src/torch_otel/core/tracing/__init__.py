"""Spans, sinks, meters, the context and the clock."""
