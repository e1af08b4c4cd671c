"""What keeps Redis and SQL in step: events go one way, definitions the other."""
