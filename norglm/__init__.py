"""From raw Norwegian text to a language model, with an energy report."""

__version__ = "0.1.0"
