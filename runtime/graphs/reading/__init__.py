"""Reads the files that a user gave: unpacks them, checks them, and finds the facts about their model."""
