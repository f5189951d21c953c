"""Text processing as pure functions over Arrow string arrays. Nothing here reads a file or a recipe."""
