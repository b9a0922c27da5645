"""Halation."""
