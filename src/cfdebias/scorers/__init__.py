"""Adapters that wrap any supported type of model as a `Scorer`."""
