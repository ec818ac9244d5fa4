"""What a step drafts and verifies. Pure."""
