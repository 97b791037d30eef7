"""Shortcut features of a text: the flags that detect them, and datasets annotated with flags."""
