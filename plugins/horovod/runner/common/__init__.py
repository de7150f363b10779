"""Names that Ray Train imports."""
