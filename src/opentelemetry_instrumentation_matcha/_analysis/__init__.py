"""What a run means. These are pure functions from records to results."""
