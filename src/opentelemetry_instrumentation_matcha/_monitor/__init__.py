"""What `matcha monitor` watches."""
