"""Checks that run beside each optimizer's steps. See docs/guards.md."""
