"""The pages for people, at /."""
