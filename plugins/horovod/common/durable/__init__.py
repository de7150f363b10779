"""State folders, which keep commits beyond the end of a job. See docs/state-folders.md."""
