"""An HTML report on finished and unfinished runs."""
