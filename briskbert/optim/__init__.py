"""Optimizers, schedules, and each tensor's own settings."""
