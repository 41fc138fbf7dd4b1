"""Ragged columns in memory."""
