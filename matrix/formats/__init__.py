"""Readers of what users type and save, and the wording and layout of what they are shown."""
