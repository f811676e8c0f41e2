"""Journals episodes, and brings failed environments back."""
