"""Task definitions that all stages share: data columns, prompt templates and truncation."""
