"""What a report says of one run."""
