"""The record of a step, and its one judge."""
