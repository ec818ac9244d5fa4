"""Trained drafters. Text matches need no device: they come with the plan."""
