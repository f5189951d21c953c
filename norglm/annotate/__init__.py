"""`norglm annotate`: a web application for writing dialogues and summaries, and collecting ratings and preferences."""
