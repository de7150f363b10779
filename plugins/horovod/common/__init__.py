"""The core that all frameworks' adapters share. It imports no framework."""
