"""Fixtures, fakes and oracles that several test modules use."""
