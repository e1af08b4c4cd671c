"""Redis, the working copy: choosing, rewarding, and the events they leave."""
